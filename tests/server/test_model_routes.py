"""/v1/models and /tokenizer_info, and the path prefix."""

import anthropic
import openai
import pytest
from support.server import Server
from support.tokenizer import CHAT_TEMPLATE

STRICT = {"_strict_response_validation": True}


def test_paths_work_with_and_without_the_prefix(guarded):
    statuses = [guarded.get(path).status_code for path in ("/llm/health", "/health", "/llmhealth")]
    assert statuses == [200, 200, 401]


def test_one_model_by_its_name(guarded, tiny_model):
    """The name is a path here, so it has slashes, as a Hugging Face id does."""
    with (
        openai.OpenAI(base_url=f"{guarded.url}/llm/v1", api_key="sesame", **STRICT) as first,
        anthropic.Anthropic(base_url=guarded.url, api_key="sesame", **STRICT) as second,
    ):
        for client in (first, second):
            assert [model.id for model in client.models.list()] == [str(tiny_model)]
            assert client.models.retrieve(str(tiny_model)).id == str(tiny_model)
    key = {"X-Api-Key": "sesame"}
    assert guarded.get(f"/v1/models/{tiny_model}", headers=key).json()["max_model_len"] == 2048
    assert guarded.get("/v1/models/", headers=key).json()["object"] == "list"
    absent = guarded.get("/v1/models/absent%FF", headers=key)
    assert absent.status_code == 404 and "does not exist" in absent.json()["error"]["message"]


def test_a_models_name_may_be_encoded_or_not(tiny_model):
    names = ["org/model-4bit", "org/a+b c:é", "100%/sure?", "org"]
    with (
        Server(tiny_model, "--served-model-name", *names) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", **STRICT) as client,
    ):
        assert [client.models.retrieve(name).id for name in names] == names
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("org/model")
        for sent in "org/model-4bit", "org%2Fmodel-4bit", "org%2fmodel-4bit":
            assert server.get(f"/v1/models/{sent}").json()["id"] == names[0]
        assert server.get("/v1/models/org%00/absent").status_code == 404


def test_tokenizer_info_needs_its_flag(guarded, reciter):
    info = guarded.get("/tokenizer_info", headers={"X-Api-Key": "sesame"}).json()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", CHAT_TEMPLATE)
    assert info["tokenizer_class"] == "PreTrainedTokenizerFast"
    absent = reciter.get("/tokenizer_info")
    assert absent.status_code == 404 and "--enable-tokenizer-info-endpoint" in absent.text

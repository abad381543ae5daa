"""Writes the first inputs of each fuzz target, and those that once failed: python -m fuzz.seeds FOLDER"""

import json
import struct
import sys
from pathlib import Path
from random import Random

import numpy as np
from support import families
from support.bodies import CHAT, MESSAGES, RESPONSES
from support.checkpoint import Checkpoint
from support.formats import BF16, Awq, CompressedTensors, Gptq
from support.minifloats import Fp8, Mxfp8, Nvfp4
from support.safetensors_file import DTYPE_NAMES, file_header
from support.tokenizer import write_tokenizer

TESTS = Path(__file__).resolve().parents[1]
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
FORMATS = [
    Gptq(),
    Gptq(bits=8, symmetric=False, reordered=True, version=2),
    Awq(),
    CompressedTensors(symmetric=False, reordered=True),
    CompressedTensors(bits=8, group=-1, symmetric=False, old_zeros=True),
    Fp8("block"),
    Fp8("tensor"),
    Fp8("channel", "compressed-tensors"),
    Nvfp4("modelopt"),
    Nvfp4("compressed-tensors"),
    Mxfp8(),
]


def read_json(path):
    return json.loads((TESTS / path).read_text())


def folder_of(checkpoint, **more):
    def describe(name, tensor):
        bits = np.frombuffer(tensor.tobytes(), f"<i{tensor.itemsize}").tolist()
        return [DTYPE_NAMES[tensor.dtype], tensor.shape, bits if name.endswith("g_idx") else bits[:2]]

    tensors = {name: describe(name, tensor) for name, tensor in checkpoint.tensors().items()}
    return {"config.json": checkpoint.config, "tensors": tensors, **more}


def checkpoint():
    for index, format in enumerate(FORMATS):
        yield folder_of(Checkpoint(families.llama(**SMALL), format), cut=index % 2 == 1)
    experts = {**SMALL, "moe_intermediate_size": 64, "num_experts_per_tok": 1}
    glm = {**experts, "n_routed_experts": 2, "num_nextn_predict_layers": 1}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    for config in (
        families.glm4_moe(**glm, head_dim=64),
        families.glm4_moe_lite(**glm, q_lora_rank=32, kv_lora_rank=32, qk_nope_head_dim=32, v_head_dim=32),
        families.qwen3_moe(**experts, num_experts=2),
        families.qwen2(**SMALL, rope_scaling=yarn, use_sliding_window=True, sliding_window=8),
        families.cohere2(**SMALL),
        families.cohere2_moe(**SMALL, num_experts=2, num_experts_per_tok=1, num_shared_experts=1),
        families.qwen3_5_moe(**experts, num_experts=2, num_nextn_predict_layers=1, linear_value_head_dim=16),
        families.glm5_next(
            **experts, n_routed_experts=2, num_nextn_predict_layers=1, layer_types=["linear_attention"]
        ),
    ):
        more = {
            "generation_config.json": {"temperature": 0.5, "top_k": 3, "eos_token_id": [1, 2]},
            "model.safetensors.index.json": {"weight_map": {"lm_head.weight": "model.safetensors"}},
        }
        yield folder_of(Checkpoint(config, BF16), mtp="n_routed_experts" in config, round=True, **more)
    gptq = folder_of(Checkpoint(families.llama(**SMALL), Gptq()))
    rules = {"dynamic": {"-:.*q_proj": {}, r"+:model\.layers\.0\.mlp": {"bits": 4, "group_size": 32}}}
    yield gptq | {"quantize_config.json": gptq["config.json"].pop("quantization_config") | rules}
    yield file_header([("a", "BF16", (2, 2)), ("b", "I32", ())]) + bytes(12)


def tokenizer():
    common, *records = read_json("unit/text/recorded.json")
    # Only the first merges, which keeps a run short.
    vocab = {piece: id for piece, id in common["model"]["vocab"].items() if id < 290}
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in common["model"]["merges"]]
    merges = [pair for pair in pairs if {*pair, "".join(pair)} <= vocab.keys()]
    for index, record in enumerate(records):
        files = record["files"]
        files["tokenizer.json"]["model"] = common["model"] | {"vocab": vocab, "merges": merges}
        yield files | {"text": "".join(common["texts"][index :: len(records)])}


def jinja():
    yield from (case["source"].encode() for case in read_json("templates/recorded/language.json")["cases"])
    yield from (path.read_bytes() for path in sorted(TESTS.glob("*/*.jinja")))


TAGGED_CALL = "<tool_call>f<arg_key>s</arg_key><arg_value>é</arg_value></tool_call>"
JSON_CALL = '{"name": "f", "arguments": {"s": "\\u00e9\\n", "a": [1.5e3, null, {}]}}'


def replies():
    values = {"i": "3", "n": "null", "b": "True", "o": '{"k": [1]}', "a": "[]", "u": "7", "s": '"'}
    arguments = "".join(f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n" for k, v in values.items())
    texts = [
        f"<think>Hm.</think>\nSo.{TAGGED_CALL}<tool_call>g</tool_call>",
        f"Hm.</think><tool_call>f\n{arguments}</tool_call>",
        f"<think>\n</think> <tool_call>\n{JSON_CALL}\n</tool_call>",
        '<|python_tag|>{"parameters": {"i": 1}, "name": "f"}; {"name": "g", "parameters": {}}',
        '<|START_THINKING|>Hm.<|END_THINKING|><|START_ACTION|>[{"tool_call_id": "0", "tool_name": "f", '
        '"parameters": {"b": true}}]<|END_ACTION|><|START_RESPONSE|>So.<|END_RESPONSE|>',
        "<tool_call>\n<function=f>\n<parameter=s>\na\n<parameter=o>\n{'k': (1., None)}\n</function>",
    ]
    for markup in range(72):
        yield bytes([markup, markup * 37 % 256]) + texts[markup % 6].encode()


def requests():
    options = {
        "max_tokens": 90, "min_tokens": 1, "n": 2, "seed": 1, "temperature": 0.5, "top_p": 0.5, "top_k": 2,
        "stop": ["So", "é!"], "stop_token_ids": [3], "logit_bias": {"5": 1}, "prompt_logprobs": 1,
        "include_stop_str_in_output": True, "return_token_ids": True, "truncate_prompt_tokens": 40,
        "bad_words": ["no"], "priority": 1, "cache_salt": "s",
    }  # fmt: skip
    schema = {"type": "object", "properties": {"s": {"$ref": "#/$defs/s"}}, "$defs": {"s": {"enum": ["a"]}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    hello = {"messages": [{"role": "user", "content": "Hello"}], "tools": tools}
    bodies = [
        (0, {"prompt": ["ab", [1, 2]], "echo": True, "logprobs": 2, "allowed_token_ids": [1, 2], **options}),
        (0, {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
        *((0, {"prompt": [1], "structured_outputs": {kind: value}}) for kind, value in
          {"regex": "a+", "choice": ["a"], "grammar": 'root ::= "a"', "json": schema}.items()),
        (1, {**hello, "logprobs": True, "top_logprobs": 2, "thinking_token_budget": 3, **options}),
        (1, {**hello, "tool_choice": "required", "parallel_tool_calls": False}),
        (1, {**hello, "tool_choice": tools[0], "response_format": {"type": "json_object"}}),
        *((1, body) for body in read_json("templates/requests.json").values()),
        (1, CHAT),
        (2, MESSAGES | {"max_tokens": 150, "stop_sequences": ["!"]}),
        (3, RESPONSES | {"max_output_tokens": 150}),
        (4, MESSAGES),
        (5, {**hello, "return_token_strs": True}),
        (6, {"tokens": [226, 130, 172]}),
    ]  # fmt: skip
    says = [f"Hm.</think>So.{TAGGED_CALL}", f"</think><tool_call>{JSON_CALL}</tool_call>"]
    for route, body in bodies:
        for parser, stream in enumerate([False, True]):
            body = {**body, "route": route, "parser": parser, "says": says[parser], "stream": stream}
            yield (
                body | {"prompt_logprobs": None, "stream_options": {"include_usage": True}}
                if stream
                else body
            )


def grammar():
    from structured.probe import schema_rule
    from structured.random_schemas import random_schema
    from structured.samples import RULES, regex

    yield from RULES.values()
    yield from map(regex, [r"(?i)a{2,}(b|[^c-e\d])*?$", r"^(?!ab)(?=.*\bc)\p{Lu}\u00e9.+"])
    for seed in range(60):
        style = [{}, {}, {"style": "glm_xml"}, {"style": "qwen_xml"}][seed % 4]
        yield schema_rule(random_schema(Random(seed), "object" if style else None), **style)


LIMITS_BYTES = 152  # sizeof(Limits), the largest of an order's fields


def ranks():
    """After the order to load: each kind of order, and a whole step with its masks and its wait."""

    def order(kind, fields=b"", records=b""):
        body = struct.pack(f"<Q{LIMITS_BYTES}s", kind, fields) + records
        return struct.pack("<II", 0, len(body)) + body

    load = order(0, struct.pack("<i", 1))
    yield from (load + order(kind) for kind in range(6))
    admission = struct.pack("<40x9i4x", 1, 0, 2, 2, 2, 1, 4, 1, 3)
    page, words = struct.pack("<4i", 1, 0, 0, 5), struct.pack("<3ifi", 7, 8, 9, 0.5, 10)
    entries = struct.pack("<16i", *(0, 3, 2, 2, 1, -1, 0, 0), *(1, 0, 2, 1, 1, 2, 2, 0))
    copy = struct.pack("<4Q6i", 1, 2, 0, 9, 3, 2, 8, 0, 6, 0)
    snapshot = struct.pack("<3i", 1, 0, 0)
    step = order(
        1, struct.pack("<48x8i", 1, 1, 2, 5, 1, 1, 1, 3), copy + admission + page + entries + snapshot + words
    )
    yield load + step + order(2, records=bytes(24)) + order(3)


def cache_files():
    """The sample of the stored format, whole and with either file cut short."""
    index, pages = (path.read_bytes() for path in sorted(TESTS.glob("unit/tiers/version-1/*")))
    for index_size, pages_size in [(len(index), len(pages)), (100, len(pages)), (len(index), 5000), (0, 0)]:
        yield struct.pack("<H", index_size) + index[:index_size] + pages[:pages_size]


TARGETS = [checkpoint, tokenizer, jinja, replies, requests, ranks, grammar, cache_files]


def write_seeds(folder):
    (folder / "model").mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder / "model", (TESTS / "agents" / "template.jinja").read_text())
    for target in TARGETS:
        (folder / target.__name__).mkdir(exist_ok=True)
        failed = (path.read_bytes() for path in sorted(TESTS.glob(f"fuzz/failed/{target.__name__}-*")))
        for index, seed in enumerate([*target(), *failed]):
            seed = seed if isinstance(seed, bytes) else json.dumps(seed, separators=(",", ":")).encode()
            (folder / target.__name__ / str(index)).write_bytes(seed)


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))

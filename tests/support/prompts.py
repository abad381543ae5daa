"""Two of the chat formats cannot return their prompt, so agents/template.jinja can raise an error with it."""


def prompt_or_refusal(server, path, **body):
    """A message with the prompt in «», unless the request is refused before it is rendered."""
    response = server.post(path, body | {"chat_template_kwargs": {"show_prompt": True}})
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def prompt_of(server, path, body):
    message = prompt_or_refusal(server, path, **body)
    assert "«" in message, message
    return message.split("«")[1].split("»")[0]

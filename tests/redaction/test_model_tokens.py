"""Redacted text cannot be recovered from a response's tokens, bytes, alternatives or token ids."""

import json

import pytest

import relay
from relay._redaction.redactor import Redactor

KEY_TOKENS = ["gsk_", "a1B2", "c3D4", "e5F6", "g7H8", "i9J0", "k1L2"]
TOKENS = ["Use", " é ", *KEY_TOKENS, " now"]
REDACTED_TOKENS = ["Use", " é ", "[REDACTED]", *[""] * 6, " now"]


def build_entries(tokens, *, has_bytes=True):
    entries = [
        {"token": token, "logprob": -0.5} | ({"bytes": list(token.encode())} if has_bytes else {})
        for token in tokens
    ]
    return [entry | {"top_logprobs": [entry] * is_kept(entry["token"])} for entry in entries]


def is_kept(token):
    return token not in ("", "[REDACTED]")


def build_chat_response(tokens):
    message = {"role": "assistant", "content": "".join(tokens)}
    return {"choices": [{"message": message, "logprobs": {"content": build_entries(tokens)}}]}


def build_completion(tokens):
    alternatives = [{token: -0.5} if is_kept(token) else {} for token in tokens]
    logprobs = {"tokens": tokens, "token_logprobs": [-0.5] * 10, "top_logprobs": alternatives}
    return {"choices": [{"text": "".join(tokens), "logprobs": logprobs}]}


def build_responses_output(tokens):
    part = {"type": "output_text", "text": "".join(tokens), "logprobs": build_entries(tokens)}
    return {"output": [{"type": "message", "content": [part]}]}


def build_gemini_response(tokens):
    chosen = [{"token": token, "tokenId": 7 if is_kept(token) else None} for token in tokens]
    alternatives = [{"candidates": [entry]} if entry["tokenId"] else {} for entry in chosen]
    result = {"chosenCandidates": chosen, "topCandidates": alternatives}
    content = {"parts": [{"text": "".join(tokens)}]}
    return {"candidates": [{"content": content, "logprobsResult": result}]}


def build_ollama_response(tokens):
    return {
        "response": "".join(tokens),
        "logprobs": build_entries(tokens, has_bytes=False),
        "context": [1, 2, 3] if all(tokens) else None,
    }


def build_vllm_response(tokens):
    return {"choices": [{"text": "".join(tokens), "token_ids": [1, 2] if all(tokens) else None}]}


def record_response(captured_events, response, prompt="Hello"):
    with relay.llm("model", {"messages": [{"role": "user", "content": prompt}]}) as call:
        call.output = response
    return captured_events.ends()[-1].data


@pytest.mark.parametrize(
    "build_response",
    [
        build_chat_response,
        build_completion,
        build_responses_output,
        build_gemini_response,
        build_ollama_response,
        build_vllm_response,
        lambda tokens: {"body": json.dumps(build_completion(tokens), separators=",:")},
    ],
)
def test_only_the_tokens_of_a_credential_are_removed(captured_events, build_response):
    clean_response = build_response(["Use", " it"])
    assert record_response(captured_events, clean_response) == clean_response
    recorded, expected = (
        record_response(captured_events, build_response(TOKENS)),
        build_response(REDACTED_TOKENS),
    )
    assert json.loads(recorded.get("body", "0")) == json.loads(expected.pop("body", "0"))
    assert {key: value for key, value in recorded.items() if key != "body"} == expected


def test_tokens_that_do_not_spell_the_text_are_all_removed(captured_events):
    response = build_completion([f"token_id:{index}" for index in range(10)])
    response["choices"][0]["text"] = "".join(TOKENS)
    assert "token_id" not in str(record_response(captured_events, response))


def test_the_tokens_of_a_custom_pattern_are_removed(captured_events, configure):
    configure(redact=relay.Redaction(emails=True))
    recorded = record_response(captured_events, build_chat_response(["To ", "ann", "@example.com"]))
    assert recorded == build_chat_response(["To ", "[REDACTED]", ""])


def test_the_token_ids_of_a_redacted_prompt_are_removed(captured_events):
    response = build_vllm_response(["Hi"]) | {"prompt_token_ids": [4, 5]}
    assert record_response(captured_events, response) == response
    recorded = record_response(captured_events, response, prompt="".join(TOKENS))
    assert recorded == response | {"prompt_token_ids": None}


def test_the_tokens_in_a_generators_chunks_are_removed(captured_events):
    @relay.tool
    def forward_chunks():
        for token in TOKENS:
            yield {"delta": token, "logprobs": build_entries([token])}

    list(forward_chunks())
    entries = [chunk["logprobs"][0] for chunk in captured_events.ends()[0].data["result"]]
    text = b"".join(bytes(entry["bytes"]) for entry in entries).decode() + str(entries)
    assert text.startswith("Use é [REDACTED]")
    assert not [token for token in KEY_TOKENS if token in text]


def test_tokens_under_content_and_probs_are_redacted():
    tokens = ["password", "=", "q7Lm2Xv9", "Rt4Kp8Zw3Nb6"]
    entries = [{"content": token, "probs": [{"tok_str": token, "prob": 1}]} for token in tokens]
    response = {"content": "".join(tokens), "completion_probabilities": entries}
    assert Redactor(relay.Redaction()).redact_value(response)["completion_probabilities"] == [
        *entries[:2],
        {"content": "[REDACTED]", "probs": []},
        {"content": "", "probs": []},
    ]


def build_chat_chunks(tokens, *, has_logprobs=True):
    choices = [
        {"index": 0, "delta": {"content": token}}
        | ({"logprobs": {"content": build_entries([token])}} if has_logprobs else {})
        for token in tokens
    ]
    return [{"id": "chat-1", "choices": [choice]} for choice in choices]


def encode_events(chunks):
    return [f"data: {json.dumps(chunk)}\n\n" for chunk in chunks]


@pytest.mark.parametrize(
    "build_value",
    [
        build_chat_chunks,
        lambda tokens: build_chat_chunks(tokens, has_logprobs=False),
        lambda tokens: json.dumps(build_chat_chunks(tokens)),
        lambda tokens: encode_events(build_chat_chunks(tokens)),
        lambda tokens: "".join(encode_events(build_chat_chunks(tokens))) + "data: [DONE]\n\n",
        lambda tokens: [{"index": 0, "delta": {"text": token}} for token in tokens],
        lambda tokens: [build_ollama_response([token]) for token in tokens],
        lambda tokens: {"logprobs": {"content": build_entries(tokens)}},
        lambda tokens: {"logprobs": build_entries(tokens, has_bytes=False)},
        lambda tokens: {"logprobs": {"tokens": tokens}},
    ],
)
def test_a_credential_that_only_chunks_or_tokens_spell_is_removed(build_value):
    redactor = Redactor(relay.Redaction())
    clean_value = build_value(["Use", " a1B2", " now"])
    assert redactor.redact_value(clean_value) is clean_value
    text = str(redactor.redact_value(build_value(TOKENS)))
    assert "[REDACTED]" in text
    for token in KEY_TOKENS:
        assert token not in text
        assert str(list(token.encode())).replace(" ", "") not in text.replace(" ", "")


def test_interleaved_choices_are_joined_separately():
    def build_chunks(tokens):
        return [
            {"choices": [{"index": index, "delta": {"content": text}}]}
            for token in tokens
            for index, text in enumerate([token, " and"])
        ]

    redacted = Redactor(relay.Redaction()).redact_value(build_chunks(TOKENS))
    assert redacted == build_chunks(REDACTED_TOKENS)

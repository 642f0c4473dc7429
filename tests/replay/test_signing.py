"""A request with an AWS signature that an intercept changes is signed again, or is not sent."""

import re

import anthropic
import botocore.auth
import botocore.awsrequest
import botocore.credentials
import httpx
import pytest

import relay
from tests import provider
from tests.replay.scripted_server import ScriptedServer, encode_json
from tests.replay.test_differential import REQUEST, call_converse


@pytest.fixture
def server():
    with ScriptedServer() as server, relay.intercept(lambda call: call.input.update(note="Edited")):
        yield server


def call_anthropic_on_bedrock(url, stream):
    keys = {"aws_access_key": "made-up", "aws_secret_key": "made-up", "aws_region": "us-east-1"}
    anthropic.AnthropicBedrock(base_url=url, **keys).messages.create(**REQUEST, max_tokens=9)


@pytest.mark.parametrize("call_model", [call_converse, call_anthropic_on_bedrock])
def test_the_signature_covers_the_changed_body(server, call_model):
    server.replies.append(encode_json(provider.build_converse_reply("m", [])[0]))
    call_model(server.url, False)
    ((path, headers, body),) = server.requests
    names, signature = re.search(r"Headers=(.+), Signature=(.+)", headers["authorization"]).groups()
    signed_headers = {name: headers[name] for name in names.split(";")}
    request = botocore.awsrequest.AWSRequest("POST", server.url + path, signed_headers, body)
    request.context["timestamp"] = headers["x-amz-date"]
    credentials = botocore.credentials.Credentials("made-up", "made-up")
    signer = botocore.auth.SigV4Auth(credentials, "bedrock", "us-east-1")
    text = signer.string_to_sign(request, signer.canonical_request(request))
    assert b"Edited" in body and signer.signature(text, request) == signature


def test_a_request_with_an_unknown_signer_is_not_sent(server):
    headers = {"authorization": "AWS4-HMAC-SHA256 Credential=made-up, Signature=00"}
    with pytest.raises(RuntimeError, match="AWS signature"):
        httpx.post(f"{server.url}/model/m/converse", json=REQUEST, headers=headers)
    assert not server.requests

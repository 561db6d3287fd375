import json

import pytest

serving = pytest.importorskip("support.serving")


def test_a_server_answers_as_on_the_cpu(device, quick_products, tmp_path):
    serving.save_byte_model(tmp_path / "model")
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "boolean"}}}

    def answers(*flags):
        writer = serving.opened(tmp_path / "model", "--kv-dtype", "f32", "--context", "99", *flags)
        with serving.running(writer) as server:
            given = {"model": "m", "prompt": "ab", "max_tokens": 3, "temperature": 0}
            both = server.http.post(
                "/v1/completions", json=given | {"n": 2, "echo": True, "logprobs": 1}
            ).json()["choices"]
            forced = server.chat("", response_format=schema, temperature=0).choices[0].message
        return (
            [each["text"] for each in both],
            json.loads(forced.content),
            both[0]["logprobs"]["token_logprobs"][1:],
        )

    ours, theirs = answers("--device", device.type), answers()
    assert ours[:2] == theirs[:2] and ours[2] == pytest.approx(theirs[2], abs=1e-3)

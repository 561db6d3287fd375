"""`fxlathe serve` in processes of its own."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.serving import command

pytestmark = pytest.mark.heavy

LONG = {"max_tokens": 600, "seed": 1, "extra_body": {"ignore_eos": True}}


def ends_its_answers_on_sigterm(process, server):
    """Returns the log."""
    stream = server.chat("a secret", stream=True, stream_options={"include_usage": True}, **LONG)
    next(stream)
    process.send_signal(signal.SIGTERM)
    assert list(stream)[-1].usage.completion_tokens == 600
    return process.communicate(timeout=120)[1]


def test_sigterm_lets_running_answers_end(folder):
    with command(folder) as (process, server):
        log = ends_its_answers_on_sigterm(process, server)
    assert process.returncode == 0, log
    assert "/v1/chat/completions 200" in log and "secret" not in log


def test_ranks_serve_one_model_together(folder, server):
    def ask(each, at):
        options = {"response_format": {"type": "json_object"}} if at % 2 else {"stop": "a"}
        answer = each.chat("abc" * 30 * (at % 3), max_tokens=20, temperature=0, **options)
        return answer.choices[0].message.content

    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    with command(folder, launcher=(*launcher, "--nproc-per-node=2")) as (process, mesh):
        with ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(ask, [mesh] * 6, range(6)))
        assert answers == [ask(server, at) for at in range(6)]
        log = ends_its_answers_on_sigterm(process, mesh)
    assert "fxlathe: error" not in log and log.count("/v1/chat/completions 200") == 7

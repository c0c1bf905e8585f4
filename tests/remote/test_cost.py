import json
from pathlib import Path

import pytest
import tiktoken

from benchmarks.remote.stand_in import Reply
from tutelage import Data, InputError, Model, RunError
from tutelage.cli import main

PROMPTS = [f"row {number} of many" for number in range(60)]


@pytest.fixture
def tables(monkeypatch):
    """An encoding in which each byte is a token."""
    ranks, asked = {bytes([byte]): byte for byte in range(256)}, []
    encoding = tiktoken.Encoding("bytes", pat_str=r"[\s\S]", mergeable_ranks=ranks, special_tokens={"<|end|>": 256})
    monkeypatch.setattr("tiktoken.get_encoding", lambda name: asked.append(name) or encoding)
    return asked


def test_the_estimate_counts_the_system_prompt_the_overhead_and_n_and_needs_no_key(tables):
    cost = Model("openai:gpt-4-turbo").estimate_cost(["abc", "<|end|>"], ["12", "1234"], n=5, system="hi", rpm=6)
    each = 3 + len("system") + 2 + 3 + len("user") + 3
    assert (cost.input_tokens, cost.output_tokens, cost.approximate) == (2 * each + 3 + 7, 5 * 6, False)
    assert (cost.input_cost, cost.output_cost) == pytest.approx((52 * 10e-6, 30 * 30e-6))
    assert (cost.total_cost, cost.seconds, tables) == (pytest.approx(0.00142), 20, ["cl100k_base"])


def test_guesses_caps_prices_batches_and_the_tighter_limit(tables):
    def estimate(*outputs, **options):
        return Model("openai:gpt-4-turbo").estimate_cost(["a"] * 10, *outputs, **options)

    assert [estimate(*given).output_tokens for given in ([], ["abc"], [["a", "abc"]])] == [20480, 30, 20]
    assert estimate("abcdef", max_tokens=4).output_tokens == estimate(max_tokens=4).output_tokens == 40
    assert (
        estimate("a", prices=(1e6, 2e6)).total_cost
        == 2 * estimate("a", prices=(1e6, 2e6), batch=True).total_cost
        == 130
    )
    assert estimate("a", rpm=1000, tpm=60).seconds == 120 and estimate("a").seconds is None


def test_offline_the_count_is_called_approximate_and_an_unknown_price_stays_unknown(capsys):
    Path("rows.csv").write_text("question\n" + "word " * 80)
    assert main(["cost", "openai:gpt-4o", "rows.csv", "--prompt", "question", "--max-tokens", "1000"]) == 0
    assert "1,000 output tokens ($0.0100), by an approximate count" in capsys.readouterr().out
    assert main(["cost", "openai:unheard-of", "rows.csv", "--prompt", "question", "--outputs", "a", "--json"]) == 0
    shown = capsys.readouterr()
    assert json.loads(shown.out)["total_cost"] is None and "Give prices" in shown.err
    with pytest.raises(InputError, match="max_cost needs a price"):
        Model("openai:unheard-of").generate("a", max_cost=1)


def test_the_name_of_a_file_is_data_and_not_a_prompt(gpt):
    Path("rows.json").write_text(json.dumps([{"prompt": "a"}] * 7))
    assert gpt.estimate_cost("rows.json", max_tokens=1).requests == 7


def test_reasoning_that_only_the_total_shows_is_paid_for(gpt, server):
    usage = {"prompt_tokens": 10, "completion_tokens": 1, "total_tokens": 111}
    server.trouble = lambda body: Reply(server.answer(body) | {"usage": usage})
    gpt.generate("a")
    assert gpt.spent.output_tokens == 101


def test_a_dry_run_sends_nothing_and_has_the_cost(gpt, server, tiny):
    rows = Data("sums", data_content=[{"problem": "1+1", "solution": "\\boxed{2}"}] * 3)
    report = gpt.benchmark("math", rows, dry_run=True, max_tokens=100)
    assert report.cost.output_cost == pytest.approx(300 * 30e-6) and "cost: $" in str(report) and not server.requests
    assert tiny().estimate_cost(rows, max_tokens=2, prices=(1e6, 0)).total_cost == 9


def test_a_run_says_what_it_spent_with_cached_tokens_at_their_price(server, capsys):
    usage = {"prompt_tokens": 2000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 1000}}
    server.trouble = lambda body: Reply(server.answer(body) | {"usage": usage})
    (model := Model("openai:gpt-4o")).generate(["a", "b"])
    assert model.spent.total_cost == pytest.approx(2 * (1000 * 2.5 + 1000 * 1.25 + 100 * 10) / 1e6)
    assert "Spent $0.00950 for 2 requests" in capsys.readouterr().err


@pytest.mark.parametrize("batch", [False, True])
def test_max_cost_is_never_passed_covers_the_whole_job_and_loses_nothing(gpt, server, batch):
    options = {"max_tokens": 5, "prices": (0, 1e6), "batch": batch}
    for _ in range(2):
        with pytest.raises(RunError, match=r"Stopped at \$.*max_cost=50"):
            gpt.generate(PROMPTS, max_cost=50, **options)
        assert 45 < gpt.spent.total_cost <= 50
    assert len(gpt.generate(PROMPTS, max_cost=250, **options)) == 60
    assert server.answered == dict.fromkeys(PROMPTS, 1)


def test_a_reply_that_was_lost_counts_against_the_budget_at_its_most(gpt, server, capsys):
    server.trouble = lambda _: Reply(None)
    with pytest.raises(RunError, match="max_cost=12"):
        gpt.generate("a", max_tokens=5, prices=(0, 1e6), max_cost=12)
    assert len(server.requests) == 2 and "up to $10.00 more" in capsys.readouterr().err

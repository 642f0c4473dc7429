"""Relay reads genai-prices without importing it, and gets the same data and costs."""

import dataclasses
import shutil
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import genai_prices
import pytest
from genai_prices.data import providers
from genai_prices.data_snapshot import DataSnapshot, set_custom_snapshot

from relay._providers.messages import Usage
from relay._providers.price_list import find_list_price
from relay._providers.price_source import get_price_source

PRINT_COST = """
    import sys
    sys.path.insert(0, "packages")
    usage = {"prompt_tokens": 1_000_000, "completion_tokens": 0}
    relay.JsonlSink("log.jsonl").register()
    with relay.llm("gpt-4.1", {"messages": []}) as call:
        call.output = {"model": "gpt-4.1", "choices": [], "usage": usage}
    relay.flush()
    (run,) = relay.runs("log.jsonl")
    print(next(run.walk()).cost, "pydantic" in sys.modules)
"""


def calculate_price(model, provider, usage_class, context):
    usage = usage_class(input_tokens=300_000, cache_read_tokens=70, output_tokens=900)
    start_time = datetime(2027, 1, 1, tzinfo=UTC)
    return model.calc_price(
        usage, provider, genai_request_timestamp=start_time, price_context=context
    ).total_price


@pytest.mark.stress
def test_every_provider_and_model_has_the_same_data_and_price():
    source = get_price_source()
    assert source.usage_class is not genai_prices.Usage, "the package was imported instead"
    for provider, expected_provider in zip(source.snapshot.providers, providers, strict=True):
        assert repr(dataclasses.asdict(provider)) == repr(dataclasses.asdict(expected_provider))
        for model, expected_model in zip(provider.models, expected_provider.models, strict=True):
            for context in [None, *(variant.when for variant in model.price_variants or ())]:
                assert calculate_price(
                    model, provider, source.usage_class, context
                ) == calculate_price(expected_model, expected_provider, genai_prices.Usage, context)


@pytest.mark.framework
@pytest.mark.parametrize(
    ("file_name", "old", "new", "expected"),
    [
        ("data.py", "Decimal('2')", "Decimal('77')", "77.0 False"),
        ("data.py", "providers: list[Provider] =", "providers =", "2.0 True"),
        ("types.py", "\nExtractPath =", "\npydantic.BaseModel\nExtractPath =", "2.0 True"),
    ],
    ids=["new prices", "new layout", "new use of pydantic"],
)
def test_another_release_of_genai_prices_is_used(
    run_program, tmp_path, file_name, old, new, expected
):
    directory = tmp_path / "packages" / "genai_prices"
    shutil.copytree(Path(genai_prices.__file__).parent, directory)
    path = directory / file_name
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    stdout, _ = run_program(PRINT_COST)
    assert stdout.strip() == expected


def test_each_snapshot_that_the_program_installs_is_used():
    def compute_cost():
        price = find_list_price("gpt-4.1", None, None)
        return price.compute_token_cost(Usage(prompt_tokens=1_000_000), None).dollars

    openai = next(provider for provider in providers if provider.id == "openai")
    assert compute_cost() == 2
    try:
        for dollars in (5, 7):
            prices = genai_prices.types.ModelPrice(input_mtok=Decimal(dollars))
            model = dataclasses.replace(openai.find_model("gpt-4.1"), prices=prices)
            provider = dataclasses.replace(openai, models=[model])
            set_custom_snapshot(DataSnapshot([provider], from_auto_update=True))
            assert compute_cost() == dollars
    finally:
        set_custom_snapshot(None)
    assert compute_cost() == 2

"""Our kernel for training's products, which is chosen here whatever the processor."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import colour_rows, saved_weights

from tutelage.network import matmul as products


@pytest.fixture(autouse=True, scope="module")
def _always_ours():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "_mkl_is_slow", lambda: True)
        patch.setattr(products, "_LEAST_SIDE", 2)
        patch.setattr(products, "_LEAST_PRODUCTS", 0)
        yield


def matrix(rows, columns, is_turned, margin):
    """Whole numbers, whose sums are exact in any order. It is cut from a wider one."""
    shape = (columns, rows) if is_turned else (rows, columns)
    whole = torch.randint(-4, 5, (shape[0], shape[1] + margin)).float()[:, margin:]
    return whole.t() if is_turned else whole


sides = st.integers(2, 140) | st.sampled_from([768, 1025, 2100])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(2, 140), sides, sides, st.tuples(st.booleans(), st.booleans()), st.integers(0, 3), st.integers(1, 5))
def test_any_shapes_orders_and_threads_give_torchs_product(rows, depth, width, turned, margin, threads):
    torch.manual_seed(0)
    left, right = matrix(rows, depth, turned[0], margin), matrix(depth, width, turned[1], margin)
    bias, total = matrix(1, width, False, margin)[0], matrix(rows, width, False, 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "share_threads", lambda: threads)
        assert products.matmul(left, right).equal(left @ right)
        assert products.matmul(left, right, bias).equal(left @ right + bias)
        expected = total + left @ right
        products.add_matmul(total, left, right)
        assert total.equal(expected)


def test_fsdp_can_still_free_what_was_multiplied():
    left, right = torch.ones(2, 32, 32)
    products.matmul(left, right)
    assert left.untyped_storage().resize_(0).size() == 0


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_training_ends_as_with_torchs_products(tiny, monkeypatch, name):
    options = {"max_steps": 2, "optimizer": "sgd", "lr": 0.1}
    ours = tiny(name).finetune(colour_rows(), "sft", "full_param", "ours", **options)
    monkeypatch.setattr(products, "_mkl_is_slow", lambda: False)
    theirs = tiny(name).finetune(colour_rows(), "sft", "full_param", "theirs", **options)
    torch.testing.assert_close(saved_weights(ours), saved_weights(theirs))

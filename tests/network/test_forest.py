import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tutelage.network.forest import Branch, Forest
from tutelage.network.parts import cut

runs = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=7)


def footprint(branches):
    return len(Forest(branches))


@settings(derandomize=True, deadline=None)
@given(st.lists(runs, min_size=1, max_size=9))
def test_each_distinct_prefix_stands_exactly_once(sequences):
    forest = Forest([Branch(np.array(tokens)) for tokens in sequences])
    assert len(forest) == len({tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))})
    for tokens, path in zip(sequences, forest.paths, strict=True):
        assert forest.decoder.tokens()[path].tolist() == tokens
        assert forest.decoder.positions()[path].tolist() == list(range(len(tokens)))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(runs, runs), min_size=1, max_size=9))
def test_an_encoder_shares_whole_inputs_only_and_decoders_share_under_them(pairs):
    forest = Forest([Branch(np.array(tokens), np.array(source)) for source, tokens in pairs])
    assert forest.encoder.size == sum(map(len, {tuple(source) for source, _ in pairs}))
    prefixes = {(tuple(source), tuple(tokens[: end + 1])) for source, tokens in pairs for end in range(len(tokens))}
    assert forest.decoder.size == len(prefixes)
    for (source, _), path in zip(pairs, forest.source_paths, strict=True):
        assert forest.encoder.tokens()[path].tolist() == source


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=30), st.integers(1, 200), st.integers(1, 300))
def test_parts_hold_every_item_in_order_within_the_limit(sizes, preferred, limit):
    parts = cut(sizes, sum, preferred, limit)
    assert [size for part in parts for size in part] == sizes
    assert all(len(part) == 1 or sum(part) <= limit for part in parts)


def test_a_long_shared_prefix_is_repeated_only_when_memory_forces_it():
    branches = [Branch(np.append(np.zeros(900, np.int64), np.full(20, row + 1))) for row in range(8)]
    assert len(cut(branches, footprint, 500, 5000)) == 1
    assert max(map(footprint, cut(branches, footprint, 500, 1000))) <= 1000


def test_parts_end_where_neighbours_share_least():
    branches = [Branch(np.array([family] * 40 + [99 + child] * 5)) for family in range(14) for child in range(4)]
    parts = cut(branches, lambda some: len(Forest(some)), 300)
    assert len(parts) == 3
    assert sum(len(Forest(part)) for part in parts) == len(Forest(branches))

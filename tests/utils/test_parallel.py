import pytest

from stancelab.utils.parallel import map_ahead


def test_results_keep_their_order_and_items_are_read_only_within_the_lookahead():
    items = iter(range(100))
    results = map_ahead(lambda item: 2 * item, items, lookahead=3)
    assert [next(results), next(results)] == [0, 2]
    assert next(items) == 5
    assert list(results) == [4, 6, 8, *range(12, 200, 2)]


def test_an_error_is_raised_at_its_item():
    results = map_ahead(lambda item: 1 // item, [1, 0, 1], lookahead=8)
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)

"""The partner search against exhaustive enumeration."""

from functools import cache

import numpy as np

from pipeline.methods.swap.search import Constraints, SearchPass, match_by_augmenting, match_greedily


def can_match_all(is_at_risk, is_compatible):
    """Whether some matching contains every at-risk household."""

    @cache
    def can_complete(unmatched):
        first = next((household for household in unmatched if is_at_risk[household]), None)
        return first is None or any(
            is_compatible[first, second] and can_complete(unmatched - {first, second}) for second in unmatched
        )

    return can_complete(frozenset(range(len(is_at_risk))))


def test_every_at_risk_household_is_matched_whenever_that_is_possible():
    random, feasible_count = np.random.default_rng(0), 0
    for _ in range(1500):
        count = int(random.integers(3, 13))
        masks, leaves = 2 * random.integers(4, size=count), random.integers(3, size=(2, count), dtype=np.int32)
        constraints = Constraints(
            level_masks=masks,
            leaves=leaves,
            geography_of_level=np.array([0, 0, 1]),
            area_of_leaf=np.array([[0, 0, 0], [0, 1, 2], [0, 1, 2]], np.int32),
            member_starts=np.zeros(count + 1, np.int32),
            members=np.zeros(0, np.uint32),
        )
        is_compatible = ~np.eye(count, dtype=bool)
        for level, areas in enumerate(leaves, 1):
            is_compatible &= ((masks | masks[:, None]) >> level & 1 == 0) | (areas != areas[:, None])
        partner, pair_count = np.full(count, -1, np.int32), 0
        for search in (match_greedily, match_by_augmenting):
            search_pass = SearchPass(
                recipients=np.flatnonzero((masks != 0) & (partner < 0)).astype(np.int32),
                pools=np.zeros(count, np.int64),
                pool_count=1,
                is_preferred=masks != 0,
                excluded_mask=1,
                extra_mask=2,
                allow_same_class=False,
                max_new_pairs=count,
            )
            pair_count += search(constraints, search_pass, partner)
        matched = np.flatnonzero(partner >= 0)
        assert len(matched) == 2 * pair_count
        assert (partner[partner[matched]] == matched).all()
        assert is_compatible[matched, partner[matched]].all()
        is_feasible = can_match_all(masks != 0, is_compatible)
        assert (partner[masks != 0] >= 0).all() == is_feasible
        feasible_count += is_feasible
    assert 500 < feasible_count < 1400

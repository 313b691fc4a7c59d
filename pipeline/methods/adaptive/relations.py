"""Derives from a public group list the inequalities that its counts satisfy for any persons.

A *packing* is a family of groups with disjoint code sets, of which at most one is "any". No person is in two of them,
so they add up to at most the population, and to at most a group that contains each. A *cover* of a group is a family of
"any" groups whose code sets are proper subsets with the group's as their union; for an "alone" group, one member may
be "alone". Each person of the group is in one of them, so they add up to at least the group.

Sets of codes, and sets of code sets, are bit masks.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import permutations
from operator import and_, or_
from typing import NamedTuple

import numpy as np

from pipeline.errors import InputError
from pipeline.estimation.adaptive.relations import Gate, GroupRelations, Relation
from pipeline.methods.adaptive.groups import CodeColumns, GroupList
from pipeline.methods.adaptive.overlap import invert_sets, iterate_bits
from pipeline.methods.adaptive.settings import ALONE, ANY

_MAX_STEPS = 2_000_000
_MAX_GATES = 200_000
_LIMIT_MESSAGE = (
    'its sets overlap in too many ways to make their counts consistent. Split the list, or use estimator = "unpooled"'
)
_EMPTY = -1  # the node of a family without members, whose sum is 0

type _Node = int | None  # None if there is no such family


class _CodeSet(NamedTuple):
    """Distinct `codes`, with the index of their "alone" and "any" group. Groups that cannot differ have one index."""

    codes: frozenset[int]
    alone: int | None
    any: int | None


class _Families(NamedTuple):
    """The maximum over the families with no exceptional member, and over those with at most one.

    The exceptional member is "any" in a packing, and "alone" in a cover.
    """

    strict: _Node
    relaxed: _Node


class _Circuit:
    """Collects gates, of which equal ones are shared, and relations.

    `equal_groups` has, for each group that equals no earlier one, all that equal it. `has_gaps` is as in
    `derive_relations`.
    """

    def __init__(self, group_count: int, equal_groups: Mapping[int, Sequence[int]], *, has_gaps: bool) -> None:
        self.group_count, self.has_gaps, self._equal_groups = group_count, has_gaps, equal_groups
        self.subgroups = defaultdict[int, set[int]](set)
        self._nodes, self._relations = dict[Gate, int](), list[Relation]()

    def count_group(self, group: int | None) -> _Node:
        """Return the count of `group`, from whichever of its equals has one."""
        return None if group is None else self._select_equal(self._equal_groups[group])

    def negate_group(self, group: int | None) -> _Node:
        if group is None:
            return None
        return self._select_equal([self.group_count + equal for equal in self._equal_groups[group]])

    def select_node(self, preferred: _Node, other: _Node) -> _Node:
        """Return the maximum of both, where the relations make `preferred` the larger one if it has a count."""
        return self.maximise_nodes(preferred, other) if self.has_gaps or preferred is None else preferred

    def add_nodes(self, left: _Node, right: _Node) -> _Node:
        if left is None or right is None:
            return None
        return max(left, right) if _EMPTY in (left, right) else self._create_gate(False, left, right)

    def maximise_nodes(self, left: _Node, right: _Node) -> _Node:
        """Only a packing can be empty beside an alternative, and it is then the smaller one."""
        if left is None or right is None:
            return right if left is None else left
        return max(left, right) if _EMPTY in (left, right) or left == right else self._create_gate(True, left, right)

    def join_families(self, left: _Families, right: _Families) -> _Families:
        """Return the unions of one family of `left` and one of `right`."""
        relaxed = self.add_nodes(left.relaxed, right.strict), self.add_nodes(left.strict, right.relaxed)
        return _Families(self.add_nodes(left.strict, right.strict), self.maximise_nodes(*relaxed))

    def add_packing(self, family: _Node, group: int | None) -> None:
        """Require that `family` is at most `group`, or at most the population if that is None."""
        bound = 2 * self.group_count if group is None else self.negate_group(group)
        if family != _EMPTY and (node := self.add_nodes(family, bound)) is not None:
            self._relations.append(Relation(node, group, is_cover=False))

    def add_cover(self, negated_family: _Node, group: int) -> None:
        if (node := self.add_nodes(negated_family, self.count_group(group))) is not None:
            self._relations.append(Relation(node, group, is_cover=True))

    def add_equality(self, groups: Sequence[int]) -> None:
        """Require that `groups` are equal. Without gaps, it suffices that each equals the first."""
        for first, second in permutations(groups, 2):
            if self.has_gaps or groups[0] in (first, second):
                node = self._create_gate(False, first, self.group_count + second)
                self._relations.append(Relation(node, second, is_cover=False))

    def to_relations(self) -> GroupRelations:
        """Return the relations with only the gates that they depend on."""
        used = {relation.node for relation in self._relations}
        for gate, node in reversed(self._nodes.items()):
            if node in used:
                used |= {gate.left, gate.right}
        new_nodes = {node: index for index, node in enumerate(sorted(used.union(range(2 * self.group_count + 1))))}
        gates = [gate for gate, node in self._nodes.items() if node in used]
        return GroupRelations(
            self.group_count,
            [Gate(is_maximum, new_nodes[left], new_nodes[right]) for is_maximum, left, right in gates],
            [relation._replace(node=new_nodes[relation.node]) for relation in self._relations],
            {group: np.array(sorted(others - {group})) for group, others in self.subgroups.items() if others - {group}},
        )

    def _select_equal(self, nodes: Sequence[_Node]) -> _Node:
        return reduce(self.maximise_nodes, nodes) if self.has_gaps else nodes[0]

    def _create_gate(self, is_maximum: bool, left: int, right: int) -> int:
        if len(self._nodes) >= _MAX_GATES:
            raise InputError(_LIMIT_MESSAGE)
        gate = Gate(is_maximum, min(left, right), max(left, right))
        return self._nodes.setdefault(gate, 2 * self.group_count + 1 + len(self._nodes))


class _FamilySearch:
    """Memoised recursion over the `sets` of one code list, which ascend in size."""

    def __init__(self, circuit: _Circuit, sets: Sequence[_CodeSet]) -> None:
        self._circuit, self._sets, self._step_count = circuit, sets, 0
        masks = invert_sets(tuple(item.codes for item in sets))
        self._codes = [sum(1 << code for code in item.codes) for item in sets]
        self._overlaps = [reduce(or_, (masks[code] for code in item.codes)) for item in sets]
        self._subsets = [0] * len(sets)  # proper ones
        for index, item in enumerate(sets):
            for superset in self._iterate_sets(reduce(and_, (masks[code] for code in item.codes)) ^ 1 << index):
                self._subsets[superset] |= 1 << index
        self._packings, self._covers = dict[int, _Families](), dict[tuple[int, int], _Families]()

    def add_relations(self) -> None:
        """Add the packings and covers of each group, and the packings of the population."""
        circuit = self._circuit
        for index, (_, alone, any_group) in enumerate(self._sets):
            subsets = [self._sets[subset] for subset in iterate_bits(self._subsets[index])]
            packings = self._pack_sets(self._subsets[index])
            covers = self._cover_codes(self._subsets[index], self._codes[index])
            if alone is not None:
                circuit.add_cover(covers.relaxed, alone)
                circuit.subgroups[alone] |= {item.alone for item in subsets if item.alone is not None}
            if alone is not None and alone != any_group:
                circuit.add_packing(packings.strict, alone)
            if any_group is not None:
                circuit.add_packing(packings.relaxed, any_group)
                members = (group for item in (*subsets, self._sets[index]) for group in (item.alone, item.any))
                circuit.subgroups[any_group] |= {group for group in members if group is not None}
            if any_group is not None and alone != any_group:
                circuit.add_packing(circuit.count_group(alone), any_group)
                circuit.add_cover(covers.strict, any_group)
        circuit.add_packing(self._pack_sets((1 << len(self._sets)) - 1).relaxed, None)

    def _pack_sets(self, candidates: int) -> _Families:
        """Return the largest packings of `candidates`, except those that another relation bounds by a member."""
        circuit, result = self._circuit, _Families(_EMPTY, _EMPTY)
        for component in self._split_components(candidates):
            if component not in self._packings:
                _, alone, any_group = self._sets[largest := component.bit_length() - 1]
                others = component ^ 1 << largest
                counts = circuit.count_group(alone), circuit.count_group(any_group)
                member = _Families(counts[0], circuit.select_node(counts[1], counts[0]))
                taken = circuit.join_families(member, self._pack_sets(others & ~self._overlaps[largest]))
                skipped = self._pack_sets(others)
                if not circuit.has_gaps and others == others & self._subsets[largest]:
                    skipped = _Families(
                        skipped.strict if alone is None else None, skipped.relaxed if any_group is None else None
                    )
                self._packings[component] = _Families(*map(circuit.maximise_nodes, taken, skipped, strict=True))
            result = circuit.join_families(result, self._packings[component])
        return result

    def _cover_codes(self, candidates: int, codes: int) -> _Families:
        """Return the smallest covers of `codes` by `candidates`, negated."""
        useful = [index for index in self._iterate_sets(candidates) if self._codes[index] & codes]
        if codes & ~reduce(or_, (self._codes[index] for index in useful), 0):
            return _Families(None, None)
        circuit, result = self._circuit, _Families(_EMPTY, _EMPTY)
        for component in self._split_components(sum(1 << index for index in useful)):
            required = codes & reduce(or_, (self._codes[index] for index in iterate_bits(component)))
            if (component, required) not in self._covers:
                _, alone, any_group = self._sets[largest := component.bit_length() - 1]
                others = component ^ 1 << largest
                negated = circuit.negate_group(any_group), circuit.negate_group(alone)
                member = _Families(negated[0], circuit.select_node(negated[1], negated[0]))
                taken = circuit.join_families(member, self._cover_codes(others, required & ~self._codes[largest]))
                alternatives = map(circuit.maximise_nodes, taken, self._cover_codes(others, required), strict=True)
                self._covers[component, required] = _Families(*alternatives)
            result = circuit.join_families(result, self._covers[component, required])
        return result

    def _split_components(self, candidates: int) -> Iterator[int]:
        """Yield the connected components of `candidates`, where two sets that overlap are adjacent."""
        while candidates:
            component = frontier = 1 << candidates.bit_length() - 1
            while frontier and component != candidates:
                neighbours = reduce(or_, (self._overlaps[index] for index in self._iterate_sets(frontier)))
                frontier = neighbours & candidates & ~component
                component |= frontier
            candidates ^= component
            yield component

    def _iterate_sets(self, mask: int) -> Iterator[int]:
        self._step_count += mask.bit_count()
        if self._step_count > _MAX_STEPS:
            raise InputError(_LIMIT_MESSAGE)
        return iterate_bits(mask)


def derive_relations(groups: GroupList, *, has_gaps: bool = False) -> GroupRelations:
    """Return the relations of `groups`, or raise `InputError` if finding them exceeds the work limits.

    `has_gaps` says that a group can lack a count where one within it has one, as across tables. No relation is then
    omitted because two others imply it.
    """
    originals, duplicates = dict[int, int](), defaultdict[int, list[int]](list)
    code_sets = [_list_code_sets(groups, code_list, originals) for code_list in groups.code_lists]
    for group, original in originals.items():
        duplicates[original].append(group)
    circuit = _Circuit(len(groups), duplicates, has_gaps=has_gaps)
    for sets in code_sets:
        try:
            _FamilySearch(circuit, sets).add_relations()
        except RecursionError:
            raise InputError(_LIMIT_MESSAGE) from None
    for original, equal_groups in duplicates.items():
        circuit.add_equality(equal_groups)
        contained = set(equal_groups).union(*(duplicates.get(other, ()) for other in circuit.subgroups[original]))
        circuit.subgroups |= dict.fromkeys(equal_groups, contained)
    return circuit.to_relations()


def _list_code_sets(groups: GroupList, code_list: CodeColumns, originals: dict[int, int]) -> list[_CodeSet]:
    """Return the distinct sets of `code_list` by size. Store each group's first equal group in `originals`."""
    matches = defaultdict[frozenset[int], dict[str, int]](dict)
    for index, group in enumerate(groups.groups):
        if group.code_list is code_list:
            is_either = len(code_list.column_names) == 1 or len(group.codes) == len(code_list.values)
            for match in (ALONE, ANY) if is_either else (group.match,):
                originals[index] = matches[group.codes].setdefault(match, index)
    ordered = sorted(matches, key=lambda codes: (len(codes), sorted(codes)))
    return [_CodeSet(codes, matches[codes].get(ALONE), matches[codes].get(ANY)) for codes in ordered]

"""Impostor searches: each sampled entry is a probe, and the nearest entry of another person is its false match."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cmae_reid import tuning
from cmae_reid.arrays import compute_group_means, l2_normalise
from cmae_reid.data.samples import Sample
from cmae_reid.data.tracks import Tracks
from cmae_reid.gallery.ranking import Ranking, find_shortlists
from cmae_reid.gallery.score_normaliser import identify_entry
from cmae_reid.stores.entries import Entry, SearchFilter
from cmae_reid.stores.store import Store

DEPTHS = 48, 512  # The shortlist is widened until it has another person.
MAX_TRACK_CROPS = 16
LINKED_NEIGHBOURS = 16

Sightings = dict[str | None, dict[tuple[str | None, str | None], list[Entry]]]
"""Each named person's entries, by camera and track."""


@dataclass(frozen=True)
class ImpostorSearches:
    """One row for each search.

    Attributes:
        codes: (searches, dim) probe codes.
        people: (searches,) an index for each person.
        is_own: (searches, sampled entries): whether the entry shows the search's own person.
        impostor_distances: (searches,) to the nearest entry of another person.
        uses_links: Whether linking said which unnamed entries show one person.
    """

    codes: np.ndarray
    people: np.ndarray
    is_own: np.ndarray
    impostor_distances: np.ndarray
    uses_links: bool


def run_impostor_searches(
    store: Store,
    sample: Sequence[Entry],
    sample_codes: np.ndarray,
    search_count: int,
    hub_columns: Sequence[int],
    is_track: bool,
    search_filter: SearchFilter,
    other_cameras: bool,
) -> ImpostorSearches:
    """Search with the first `search_count` entries of `sample`, or with the means of their tracks.

    Args:
        sample_codes: The (n, dim) gallery codes of `sample`.
        hub_columns: The code values that hold a hub penalty, and are 0 in a probe.
    """
    entries, codes = sample[:search_count], sample_codes[:search_count]
    sightings: Sightings = defaultdict(lambda: defaultdict(list))
    for entry in store.find_entries("pid", list({entry.pid for entry in entries if entry.pid is not None})):
        sightings[entry.pid][entry.camid, entry.track].append(entry)
    probes, probe_codes = list(entries), codes.copy()
    if is_track:
        probes, probe_codes = _average_tracks(store, entries, sightings)
    probe_codes[:, hub_columns] = 0
    linked_people = _link_unnamed_entries(store, entries, codes, hub_columns)

    def identify_person(entry: Entry) -> Hashable:
        return linked_people.get(identify_entry(entry), identify_entry(entry))

    def find_impostor_distance(row: int, shortlist: Ranking) -> float:
        person = identify_person(probes[row])
        return next((distance for entry, distance in shortlist if identify_person(entry) != person), np.inf)

    def has_impostor(row: int, shortlist: Ranking) -> bool:
        return find_impostor_distance(row, shortlist) < np.inf

    rows_by_filter = defaultdict(list)
    for row, probe in enumerate(probes):
        own_filter = search_filter
        if other_cameras and probe.camid is not None:
            own_filter = replace(search_filter, excluded=(*search_filter.excluded, probe.camid))
        rows_by_filter[own_filter].append(row)

    impostor_distances = np.full(len(probes), np.inf)
    for own_filter, rows in rows_by_filter.items():
        own_filter = own_filter if store.has_entries(own_filter) else search_filter
        for row, shortlist in find_shortlists(store, probe_codes, rows, own_filter, DEPTHS, has_impostor).items():
            impostor_distances[row] = find_impostor_distance(row, shortlist)
            if np.isinf(impostor_distances[row]) and len(shortlist) == DEPTHS[-1]:
                impostor_distances[row] = shortlist[-1][1]  # A lower bound, which makes the threshold stricter.

    indices: dict[Hashable, int] = {}
    probe_people, entry_people = (
        np.array([indices.setdefault(identify_person(entry), len(indices)) for entry in group])
        for group in (probes, sample)
    )
    is_own = probe_people[:, None] == entry_people
    return ImpostorSearches(probe_codes, probe_people, is_own, impostor_distances, bool(linked_people))


def _average_tracks(store: Store, entries: Sequence[Entry], sightings: Sightings) -> tuple[list[Entry], np.ndarray]:
    """Return one entry of each sampled track, and the track's mean code.

    Where no track is named, a named person's images on one camera form one. An unnamed track has its sampled entries.
    """
    members: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        if entry.pid is None:
            members.setdefault(identify_entry(entry), []).append(entry)
        else:
            members[entry.pid, entry.camid, entry.track] = sightings[entry.pid].get((entry.camid, entry.track), [entry])
    tracks = [own[:MAX_TRACK_CROPS] for own in members.values()]
    codes = store.read_codes([entry.key for track in tracks for entry in track])
    indices = np.repeat(np.arange(len(tracks)), [len(track) for track in tracks])
    return [track[0] for track in tracks], compute_group_means(codes, indices)


def _link_unnamed_entries(
    store: Store, entries: Sequence[Entry], codes: np.ndarray, hub_columns: Sequence[int]
) -> dict[Hashable, Hashable]:
    """Return a person for the tracks of the unnamed entries and of their neighbours, if many people have several.

    A wrong link hides exactly the impostor that sets the threshold, so a few links are not worth that risk.
    Any repeat that is missed makes the threshold stricter.
    """
    rows = [row for row, entry in enumerate(entries) if entry.pid is None]
    if len(rows) < tuning.MIN_ENTRIES_TO_LINK:
        return {}
    from cmae_reid.linking.linker import TrackLinker  # It imports numba and scikit-learn, which are slow to import.

    neighbours = store.search_entries(codes[rows], LINKED_NEIGHBOURS, False, SearchFilter())[0]
    unnamed = list({entry.key: entry for entry in (*entries, *neighbours) if entry.pid is None}.values())
    tracks = Tracks.from_samples([Sample(*entry[:5]) for entry in unnamed])
    unnamed_codes = store.read_codes([entry.key for entry in unnamed])
    unnamed_codes[:, hub_columns] = 0
    links = TrackLinker().link_tracks(tracks.compute_means(l2_normalise(unnamed_codes)), tracks)
    linked_count = np.count_nonzero(np.bincount(links.people)[links.people] > 1)
    if linked_count < tuning.MIN_LINKED_SHARE * len(tracks) + tuning.MIN_LINKED_TRACKS:
        return {}
    people = links.people[tracks.sample_tracks].tolist()
    return {identify_entry(entry): ("link", person) for entry, person in zip(unnamed, people, strict=True)}

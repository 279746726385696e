"""The `place` detector: tests whether a frame matches a known place better than an unknown place would."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from neophobe.data import Block, Frame, Run
from neophobe.detectors.protocol import (
    PLACE_ROLE,
    Detector,
    Explanation,
    Learned,
    Policy,
    Scorer,
    Scores,
    Trace,
    Training,
)
from neophobe.detectors.vision.atlas import (
    MAX_PROBE_VIEWS,
    Atlas,
    AtlasBuilder,
    MatchingParameters,
    PlaceMatch,
)
from neophobe.detectors.vision.encoder import (
    EncodedFrame,
    Encoder,
    EncoderSession,
    FrameRateLimiter,
    iter_lesson_frames,
)
from neophobe.detectors.vision.gallery import compute_descriptor, select_spaced_indices
from neophobe.detectors.vision.tokens import dequantize_tokens
from neophobe.errors import NeophobeError
from neophobe.imaging.stills import encode_jpeg
from neophobe.support.compute import Cores
from neophobe.support.formatting import format_list

MAX_VIEWS, MAX_VIEWS_PER_PLACE, MAX_LESSON_VIEWS = 7000, 1000, 200  # a view takes about 31 KB
MAX_EXPLAINED_MATCHES = 3
POLICY = Policy(rise=0.3, fall=0.5, release_level=0.97)


@dataclass(frozen=True, eq=False)
class PlaceDetector(Detector):
    kind, role, takes = "place", PLACE_ROLE, ("normal", "place")

    stream: str
    encoder: Encoder
    atlases: tuple[Atlas, ...]  # from training, then one for each lesson
    impostor_levels: tuple[float, ...]  # after adding each atlas; the last is in use
    policy: Policy
    matching: MatchingParameters

    @property
    def known_places(self) -> list[str]:
        return list(dict.fromkeys(place for atlas in self.atlases for place in atlas.places))

    @cached_property
    def _merged_atlas(self) -> Atlas:
        return Atlas.concatenate(self.atlases)

    def _score_match(self, match: PlaceMatch) -> float:
        return match.compute_score(self.impostor_levels[-1], self.matching)

    def start(self, threshold: float, cores: Cores) -> Scorer:
        session, atlas = self.encoder.load(cores), self._merged_atlas

        def score_block(block: Block) -> Scores:
            frames = block.get_frames(self.stream)
            rankings = cores.map(
                lambda frame: atlas.match(session.encode_frame(frame), session, self.matching), frames
            )
            return Scores(
                np.array([frame.time for frame in frames]),
                np.array([self._score_match(matches[0]) / threshold for matches in rankings]),
                [matches[0].place for matches in rankings],
                lambda row: self._explain(
                    frames[row], rankings[row][:MAX_EXPLAINED_MATCHES], threshold, session
                ),
                frames,
            )

        return score_block

    def _explain(
        self, frame: Frame, matches: Sequence[PlaceMatch], threshold: float, session: EncoderSession
    ) -> Explanation:
        place, is_unknown = matches[0].place, self._score_match(matches[0]) >= threshold
        match_facts = [
            {
                "place": match.place,
                **match.view.to_facts(),
                "score": round(self._score_match(match) / threshold, 3),
            }
            for match in matches
        ]
        return Explanation(
            f"an unknown place; the closest is {place}" if is_unknown else f"in {place}",
            {"place": place, "matches": match_facts},
            {"frame": encode_jpeg(frame.rgb)}
            | {f"best match in {match.place}": match.view.jpeg for match in matches},
            signature=dequantize_tokens(compute_descriptor(session.encode_frame(frame))),
        )

    def taught(self, run: Run, hazard: str | None, threshold: float, cores: Cores) -> PlaceDetector:
        """Add labelled frames to their place, and high-scoring unlabelled ones to the closest place."""
        session, builder = self.encoder.load(cores), AtlasBuilder()
        for encoded in iter_lesson_frames(run, self.stream, session, MAX_LESSON_VIEWS):
            if place := run.get_place(encoded.frame.time):
                builder.add(encoded, place)
            elif hazard is None:
                closest = self._merged_atlas.match(encoded.tokens, session, self.matching)[0]
                if self._score_match(closest) >= 0.9 * threshold:
                    builder.add(encoded, closest.place)
        atlases = (*self.atlases, builder.finish())
        level = Atlas.concatenate(atlases).estimate_impostor_level(session, self.matching)
        return replace(self, atlases=atlases, impostor_levels=(*self.impostor_levels, level))

    def untaught(self) -> PlaceDetector:
        return replace(self, atlases=self.atlases[:-1], impostor_levels=self.impostor_levels[:-1])


class PlaceTrainer:
    """Collects one camera's views of the named places through `accept` and `add`, then trains in `finish`."""

    def __init__(self, training: Training, camera: str, session: EncoderSession) -> None:
        self._training, self._camera, self._session, self._builder = training, camera, session, AtlasBuilder()
        durations: dict[str, float] = defaultdict(float)
        for run in training.runs:
            for start, end, place in run.places:
                durations[place] += min(end - start, run.duration)
        view_count = min(MAX_VIEWS / len(durations), MAX_VIEWS_PER_PLACE)
        self._limiters = {
            place: FrameRateLimiter(duration / view_count) for place, duration in durations.items()
        }

    def accept(self, run: Run, frame: Frame) -> bool:
        place = run.get_place(frame.time)
        return place is not None and self._limiters[place].accept(id(run), frame.time)

    def add(self, encoded: EncodedFrame) -> None:
        self._builder.add(encoded, encoded.run.get_place(encoded.frame.time) or "")

    def finish(self) -> Learned:
        atlas, session = self._builder.finish(), self._session
        if missing_places := [place for place in self._limiters if place not in atlas.places]:
            raise NeophobeError(f"{self._camera} has no frame of the place {format_list(missing_places)}.")
        matching, policy = (
            MatchingParameters(),
            replace(POLICY, median_window_s=self._training.settings.window),
        )
        level = atlas.estimate_impostor_level(session, matching)

        def score_held_out(view: int) -> Trace:
            """Return a view's leave-one-out score, as a trace of one row that implies no false-alarm rate."""
            excluded_views = np.array([view]) if len(atlas.places) > 1 else None
            closest = atlas.match(atlas.cells[view][None], session, matching, excluded_views)[0]
            return Trace("known views", np.zeros(1), np.array([closest.compute_score(level, matching)]))

        traces = session.cores.map(score_held_out, select_spaced_indices(len(atlas.places), MAX_PROBE_VIEWS))
        detector = PlaceDetector(self._camera, session.encoder, (atlas,), (level,), policy, matching)
        return Learned(detector, traces, threshold=1.0)

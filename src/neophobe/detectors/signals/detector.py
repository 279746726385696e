"""The signals detector, and the detector that combines one of them for each group of channels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from neophobe.data import SIGNALS, Array, Block, Run
from neophobe.detectors.protocol import SIGNALS_ROLE, Bands, Detector, Explanation, Policy, Scorer, Scores
from neophobe.detectors.signals.attribution import Attribution
from neophobe.detectors.signals.legacy import LegacyModel
from neophobe.detectors.signals.lessons import HazardLesson, NormalLesson, apply_lessons
from neophobe.detectors.signals.nominal import NominalModel
from neophobe.errors import NeophobeError
from neophobe.support.compute import Cores

POLICY = Policy(rise=0.12, fall=0.3, release_level=0.95, margin=0.25, spike_level=1.5)
MAX_LESSON_VALUES = 2_000_000  # residuals from which one lesson is fitted


@dataclass(frozen=True, eq=False)
class SignalsDetector(Detector):
    kind, role, takes = "signals", SIGNALS_ROLE, ("normal", "hazard")

    channels: tuple[str, ...]
    model: NominalModel | LegacyModel
    lessons: tuple[NormalLesson | HazardLesson, ...] = ()
    policy: Policy = POLICY
    stream: str = SIGNALS

    @property
    def warm_up_s(self) -> float:
        return self.policy.rise + self.model.warm_up_s

    def start(self, threshold: float, cores: Cores) -> Scorer:
        compute_batch = self.model.start()

        def score_block(block: Block) -> Scores | None:
            if not (batch := compute_batch(block.times, block.values)):
                return None
            scores, hazards = apply_lessons(self.lessons, batch.vectors, threshold, self.model.compute_scores)
            attribution = Attribution(self.channels, batch, scores, hazards)
            # A smoothed score can peak after its fault has ended, where an explanation would not show it.
            salience = scores * np.where(scores >= 1, np.hypot(1, batch.salience), 1.0)
            return Scores(
                batch.times,
                scores,
                attribution.list_details(),
                attribution.explain,
                bands=attribution.compute_bands,
                salience=salience,
            )

        return score_block

    def taught(self, run: Run, hazard: str | None, threshold: float, cores: Cores) -> SignalsDetector:
        if not len(rows := self._sample_vectors(run)):
            raise NeophobeError(f"That interval of {run.name} has no sample of the learned signals.")
        hazards = [lesson for lesson in self.lessons if isinstance(lesson, HazardLesson)]
        lesson = (
            NormalLesson.fit(rows, threshold, hazards, self.model.compute_scores)
            if hazard is None
            else HazardLesson.fit(
                hazard, rows, self.model.examples, self.model.min_hazard_cosine, self.model.compute_scores
            )
        )
        return replace(self, lessons=(*self.lessons, lesson))

    def untaught(self) -> SignalsDetector:
        return replace(self, lessons=self.lessons[:-1])

    def _sample_vectors(self, run: Run) -> Array:
        """Return (n, views, columns): all rows of `run` or, of a long one, a sample weighted by the score."""
        sample, priorities = self.model.examples[:0].astype(np.float32), np.zeros(0)
        capacity, random = MAX_LESSON_VALUES // self.model.examples[0].size, np.random.default_rng(0)
        compute_batch = self.model.start()
        for block in run.signals():
            compute_batch = self.model.start() if block.starts_segment else compute_batch
            if (batch := compute_batch(block.times, block.values)) and not np.isnan(batch.observed).all():
                weights = self.model.compute_scores(batch.vectors) ** 4
                sample = np.concatenate((sample, batch.vectors), dtype=np.float32)
                priorities = np.concatenate((priorities, weights / random.exponential(size=len(weights))))
            if len(sample) > 2 * capacity:
                selected = np.argpartition(-priorities, capacity)[:capacity]
                sample, priorities = sample[selected], priorities[selected]
        return sample


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    columns: Array  # indices into the model's channels
    detector: SignalsDetector
    scale: float = 1.0  # of its raw scores; not 1 only in a model of format 2


def select_columns(run: Run, columns: Array) -> Run:
    def iter_blocks() -> Iterator[Block]:
        return (replace(block, values=block.values[:, columns]) for block in run.signals())

    return replace(run, signals=iter_blocks)


@dataclass(frozen=True, eq=False)
class GroupedDetector(Detector):
    """Takes the highest score of its groups, so that the cost is linear in the number of channels."""

    kind, role, takes = "signal-groups", SIGNALS_ROLE, SignalsDetector.takes

    groups: tuple[ChannelGroup, ...]
    taught_groups: tuple[tuple[int, ...], ...] = ()  # for each lesson, the groups that took it
    policy: Policy = POLICY
    stream: str = SIGNALS

    @property
    def warm_up_s(self) -> float:
        return max(group.detector.warm_up_s for group in self.groups)

    def start(self, threshold: float, cores: Cores) -> Scorer:
        scorers = [group.detector.start(threshold * group.scale, cores) for group in self.groups]
        latest: list[Scores | None] = [None] * len(scorers)  # a group's last row holds until its next

        def score_block(block: Block) -> Scores | None:
            pairs, earlier = zip(scorers, self.groups, strict=True), list(latest)
            current = [score(replace(block, values=block.values[:, group.columns])) for score, group in pairs]
            latest[:] = [new or old for new, old in zip(current, earlier, strict=True)]
            return self._merge_scores(current, earlier) if any(current) else None

        return score_block

    def taught(self, run: Run, hazard: str | None, threshold: float, cores: Cores) -> GroupedDetector:
        """A hazard is taught to the groups in which it is visible."""
        groups, taught, errors = list(self.groups), [], []
        for index, group in enumerate(groups):
            try:
                group_run, group_threshold = select_columns(run, group.columns), threshold * group.scale
                detector = group.detector.taught(group_run, hazard, group_threshold, cores)
                groups[index] = replace(group, detector=detector)
                taught.append(index)
            except NeophobeError as error:
                errors.append(error)
        if not taught:
            raise errors[-1]
        return replace(self, groups=tuple(groups), taught_groups=(*self.taught_groups, tuple(taught)))

    def untaught(self) -> GroupedDetector:
        groups = [
            replace(group, detector=group.detector.untaught()) if index in self.taught_groups[-1] else group
            for index, group in enumerate(self.groups)
        ]
        return replace(self, groups=tuple(groups), taught_groups=self.taught_groups[:-1])

    def _merge_scores(self, current: Sequence[Scores | None], earlier: Sequence[Scores | None]) -> Scores:
        """Return a row at each time at which any group has one, from the group with the highest score."""
        times = np.unique(np.concatenate([scores.times for scores in current if scores]))
        # By group and time: the index of the group's latest row, or -1 for its last row in `earlier`.
        rows = np.array([(s.times if s else times[:0]).searchsorted(times, "right") - 1 for s in current])
        values = np.array(
            [
                np.append(new.values if new else [], old.values[-1] if old else -1.0)[indices]
                for new, old, indices in zip(current, earlier, rows, strict=True)
            ]
        )
        top_groups, width = values.argmax(axis=0).tolist(), sum(len(group.columns) for group in self.groups)
        top_rows = zip(top_groups, rows[top_groups, np.arange(len(times))].tolist(), strict=True)
        sources = [
            (scores, row % len(scores.times))
            for group, row in top_rows
            if (scores := (current if row >= 0 else earlier)[group])
        ]

        def explain(row: int) -> Explanation:
            explanation, signature = sources[row][0].explain(sources[row][1]), np.zeros(width)
            signature[self.groups[top_groups[row]].columns] = explanation.signature
            return explanation if explanation.signature is None else replace(explanation, signature=signature)

        def compute_bands() -> Bands:
            names, tables = np.empty(width, object), np.full((4, len(times), width), np.nan)
            for group, scores, indices in zip(self.groups, current, rows, strict=True):
                names[group.columns] = group.detector.channels
                if scores and scores.bands and (bands := scores.bands()):
                    group_tables = np.array([bands.observed, bands.low, bands.high, bands.deviation])
                    tables[:, :, group.columns] = group_tables[:, indices.clip(0)]
            return Bands(names.tolist(), *tables)

        details = [scores.details[row] for scores, row in sources]
        salience = np.array([scores.saliences[row] for scores, row in sources])
        return Scores(times, values.max(axis=0), details, explain, bands=compute_bands, salience=salience)

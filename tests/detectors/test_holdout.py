import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from neophobe.detectors.holdout import NO_FOLD, CrossValidation, Folds, select_validation_rows


def select_rows(runs):
    return select_validation_rows(runs, np.arange(len(runs)))


def test_validation_rows_are_whole_runs_if_there_are_enough_and_otherwise_blocks():
    runs = np.repeat(np.arange(10), 7)
    assert set(runs[select_rows(runs)]) == {2, 7} and select_rows(runs).sum() == 14
    assert np.flatnonzero(select_rows(np.repeat([0, 1], 20))).tolist() == [8, 9, 10, 11, 28, 29, 30, 31]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=12).filter(lambda lengths: sum(lengths) >= 3))
def test_validation_fraction_is_positive_and_below_half(lengths):
    assert 0 < select_rows(np.repeat(np.arange(len(lengths)), lengths)).mean() < 0.5


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(5, 40), min_size=1, max_size=12))
def test_only_a_dominant_run_is_split_and_its_blocks_are_contiguous(lengths):
    runs = np.repeat(np.arange(len(lengths)), lengths)
    folds = Folds(runs, np.arange(len(runs)), 5, lopsided=0.4).rows
    for run, length in enumerate(lengths):
        run_folds, expected_count = folds[runs == run], 5 if length > 0.4 * len(runs) else 1
        assert np.count_nonzero(np.diff(run_folds)) + 1 == len(set(run_folds)) == expected_count


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(NO_FOLD, 3), st.booleans()), min_size=1, max_size=20))
def test_each_row_is_predicted_from_the_training_rows_of_the_other_folds(rows):
    folds, training_mask = map(np.array, zip(*rows, strict=True))
    validation = CrossValidation(folds, lambda mask: mask, training_mask)
    masks = validation.predict(lambda mask, indices: np.tile(mask, (len(indices), 1)))
    for fold, mask in zip(folds, masks, strict=True):
        assert (mask == (training_mask if fold == NO_FOLD else training_mask & (folds != fold))).all()
    assert validation.predict(lambda mask, indices: indices).tolist() == list(range(len(rows)))


def test_models_are_fitted_once_on_first_use():
    masks = []
    validation = CrossValidation(np.array([0, 1, 1]), lambda mask: masks.append(mask.tolist()))
    assert not masks
    for fold in (1, 1, NO_FOLD, 7):  # fold 7 has no rows, and so gets the full model
        validation.get_model(fold)
    assert masks == [[True, False, False], [True, True, True]]

"""Creates a review of a simulated joint, without a browser."""

from joints import EFFORT, VOLTS, run_command, save_joint_model, write_joint

from neophobe.review.reviewer import Reviewer

FAULTS = [(2, 3, VOLTS, 1.0), (7, 8, VOLTS, 1.0), (12, 13, EFFORT, 0.25)]


def create_review(directory, **verdicts):
    """`at2="harmless"` decides the event at 2 s. Other labels than that and "real" name a real event."""
    table = write_joint(directory / "logs/run.csv", faults=FAULTS, seconds=16)
    model = save_joint_model(directory)
    reviewer = check_and_review(model, table, directory / "out")
    for keyword, label in verdicts.items():
        verdict = (label,) if label in ("harmless", "real") else ("real", label)
        reviewer.set_verdict([get_event_at(reviewer, int(keyword[2:]))], *verdict)
    return model, table, reviewer


def check_and_review(model, table, output, *options):
    assert run_command("check", model, table, "-o", output, "--no-report", *options).exit_code in (0, 1)
    return Reviewer(model, output)


def get_event_at(reviewer, second):
    return next(
        event for group in reviewer.get_groups() for event in group if round(event.stored.start) == second
    )


def list_decision_labels(reviewer):
    return sorted((round(decision.start), decision.label) for decision in reviewer.list_decisions())


def save_all_lessons(reviewer):
    return reviewer.save_proposal(reviewer.propose_lessons().token)

from cockpit.log import Log, read_log
from cockpit.log.summary import duration, summarize
from tests.log.samples import VERSION_1, log_of, vitals
from tests.plotting.runs import TOO_DEAR, budgeted_run


def lines_of(log):
    return [" ".join(line.split()) for line in summarize(log).splitlines()]


def test_tells_ranges_estimates_and_skips():
    assert set(lines_of(read_log(VERSION_1))) >= {
        "3 tracked steps, from step 0 to 20, over 0:01:05 without the pauses before resuming",
        "mini_batch_loss 3 2.25 1.25 1.25 2.25 1 not finite; last as of step 20",
        "grad_norm 3 5 0.25 0.25 5 norm over all tensors; 1 not finite; last as of step 20",
        "trace 1 82 82 82 82 sum over all tensors; last as of step 0",
        "hist_1d 1 2 values; last as of step 0",
        "valid_loss 2 2.5 1.5 1.5 2.5",
        "phase 1 warm-up warm-up last as of step 0",
        "trace 1 0 estimate",
        "max_ev 1 10 the loss is not finite",
        "checkpoint 1",
    }


def test_an_empty_log():
    assert summarize(Log()) == "No tracked steps"


def test_rare_reasons_are_counted():
    skips = [{"step": step, "notes": {"alpha": {"skipped": f"why {step}"}}} for step in range(9)]
    assert lines_of(log_of(*skips))[-2:] == ["alpha 1 2 why 2", "alpha 6 3 6 other reasons"]


def test_control_characters_are_spelled_out():
    text = "\x1b[2J\r\x9b\u202e"
    record = {"values": {text: 1}, "metrics": {"a": text}, "notes": {text: {"skipped": text}}}
    summary = summarize(log_of({"step": 0, "event": text, **record}))
    assert summary.replace("\n", "").isprintable()
    assert summary.count(r"\x1b[2J") == 6


def test_a_budgeted_run():
    lines = {" ".join(line.split()[:2]): line for line in reversed(lines_of(budgeted_run()))}
    assert " >= " in lines["noise_scale 36"]
    assert lines["noise_scale 36"].endswith("with a lower bound only; last as of step 958")
    assert "as of" not in lines["loss 1,000"]
    skips = [line.split()[:3] for line in lines_of(budgeted_run()) if TOO_DEAR in line]
    assert skips == [["max_ev", "2", "32"], ["tic_diag", "1", "999"]]


def clock(step, time):
    return {"step": step, "values": {"time": time}}


def test_the_duration_leaves_out_pauses_and_voided_steps():
    before = [clock(0, 100.0), clock(10, 130.0), clock(20, 160.0)]
    after = [{"step": 15, "resume": True}, clock(15, 9000.0), clock(25, 9040.0)]
    log = log_of(*before, *after, vitals(0, loss=[1.0] * 30))
    assert (log.resumed_at, duration(log), duration(log, 24)) == ([15], (70, 20, 25), (30, 10, 10))
    assert lines_of(log)[:2] == [
        "Steps 0 to 29",
        "4 tracked steps, from step 0 to 25, over 0:01:10 without the pauses before resuming",
    ]
    log.add({"step": 5, "resume": True})
    assert (log.resumed_at, duration(log)) == ([5], None)

from kinspace.cli.output import create_line_reporter


def test_progress_lines_estimate_remaining_time_and_never_decrease():
    steps = {
        0: ("Reading", 0, 9),
        4: ("Reading", 8, 9),
        6: ("Training", 10, 100),
        7: ("Training", 11, 100),
        16: ("Training", 40, 100),
        17: ("Training", 41, 100),
        211: ("Training", 30, 100),
    }
    lines = []
    report_progress = create_line_reporter(lines.append, iter(steps).__next__)
    for step in steps.values():
        report_progress(*step)
    assert lines == ["Training: 40 of 100, about 20 s left", "Training: 41 of 100, about 7 min left"]

"""Formatting of benchmark results as Markdown tables. A missing value, None or NaN, is shown as a dash."""

import math


def format_number(value, format_spec=",.0f", unit=""):
    return "-" if value is None or math.isnan(value) else f"{value:{format_spec}}{unit}"


def format_ratio(ratio):
    return format_number(ratio, ".2f", "x")


def format_check(value, min_value, max_value=math.inf):
    """Whether `value` is in min_value..max_value."""
    if math.isnan(value):
        return "-"
    return "yes" if min_value <= value <= max_value else "NO"


def format_floor_columns(ratio, floor, format_spec="g"):
    return {"Floor": format_number(floor, format_spec, "x"), "Floor met": format_check(ratio, floor)}


def format_table(title, rows):
    """`rows` are dictionaries with the same keys, which are the column headings."""
    if not rows:
        return f"### {title}\n\nNo case was selected."
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return f"### {title}\n\n" + "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)

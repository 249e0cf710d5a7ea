"""The tables that the commands print."""

import io

import pytest
from rich.cells import cell_len
from rich.console import Console

from lorakeet_cli.console import Table

HEADERS = ["Adapter", "Pins", "Message"]
ROWS = [["team/日本語", 2, None], ["team/a-long-name", 0, "its [red]rank[/] is\x1b too high"]]


def printed(width, rows=ROWS, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    Console(file=file, width=width).print(Table(HEADERS, rows))
    file.seek(0)
    return file.read().strip("\n").splitlines()


def test_columns_line_up_and_cells_are_never_markup():
    assert printed(80) == [
        " Adapter           Pins  Message",
        " " + "─" * 53,
        " team/日本語       2     -",
        " team/a-long-name  0     its [red]rank[/] is? too high",
    ]


def test_the_last_column_folds_before_another_is_cut():
    assert printed(46)[3:] == [
        " team/a-long-name  0     its [red]rank[/] is?",
        "                         too high",
    ]
    assert printed(32)[3].startswith(" team/a-long…  0     its")


@pytest.mark.parametrize("width", [1, 5, 20, 33])
def test_no_line_is_wider_than_the_terminal(width):
    assert max(map(cell_len, printed(width))) <= width


def test_a_terminal_without_unicode_gets_an_ascii_rule():
    assert printed(80, [], "ascii") == [" Adapter  Pins  Message", " " + "-" * 22]

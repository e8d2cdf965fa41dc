"""The command-line interface. Declaring the commands imports only click; each imports the rest when it runs."""

from fastconv.cli.commands import main, train

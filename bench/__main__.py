"""python -m bench: run the benchmark suites and print their tables."""

import sys
from datetime import datetime
from functools import partial
from pathlib import Path

import click

from bench import distributed, suites, threads
from bench.session import Session

SUITES = {
    "reference": suites.run_reference_suite,
    "more": suites.run_extended_suite,
    "random": suites.run_random_suite,
    "predict": suites.run_prediction_suite,
    "scaling": suites.run_scaling_suite,
    "threads": threads.run_threads_suite,
    "mpi": distributed.run_mpi_suite,
    "race": suites.run_end_to_end_suite,
}


def format_machine(machine):
    properties = "; ".join(f"{name}: {value}" for name, value in (machine["cpu"] | machine["versions"]).items())
    return f"{properties}. FMA peak on {machine['threads']} threads: {machine['peak']:.0f} GFLOP/s."


@click.command(context_settings={"show_default": True})
@click.argument("suite_names", nargs=-1, type=click.Choice(list(SUITES)))
@click.option(
    "--case", "case_patterns", multiple=True, help="Only the cases that match, e.g. 'lenet-*:128'. Repeatable."
)
@click.option(
    "--peer", "peer_patterns", multiple=True, help="torch, jax, tensorflow, onnxruntime, or none. Repeatable."
)
@click.option(
    "--mode", "mode_patterns", multiple=True, help="Only the peer modes that match, e.g. '*+keep'. Repeatable."
)
@click.option(
    "--seconds",
    "window_seconds",
    type=click.FloatRange(0, min_open=True),
    help="Minimum duration of a timed window.  [default: 0.5, and half for a peer; 1 in an alternation]",
)
@click.option(
    "--rounds",
    "round_count",
    type=click.IntRange(1),
    help="Timed windows per case.  [default: 3; 5 in an alternation]",
)
@click.option("--avx2", is_flag=True, help="Restrict fastconv, and the peers that allow it, to AVX2.")
@click.option("--seed", default=0, help="Seed for the nets of the random suite.")
@click.option("--mnist", type=click.Path(exists=True), help="A directory of MNIST's IDX files, for the race suite.")
@click.option(
    "--reuse-peers",
    "peer_results_path",
    type=click.Path(exists=True, path_type=Path),
    help="Read the peers' results from this JSON file.",
)
@click.option(
    "--out",
    "output_path",
    type=click.Path(path_type=Path),
    help="The JSON file to write.  [default: runs/bench-TIME.json]",
)
def main(suite_names, seed, mnist, output_path, **session_options):
    """Benchmark fastconv against its peers. The default suite is reference."""
    if "race" in suite_names and not mnist:
        raise click.UsageError("the suite 'race' requires --mnist DIRECTORY")
    if "threads" in suite_names and session_options["peer_results_path"]:
        raise click.UsageError("the suite 'threads' alternates with PyTorch, so it cannot use --reuse-peers")
    output_path = output_path or Path("runs", f"bench-{datetime.now():%Y%m%d-%H%M%S}.json")
    session = Session(output_path=output_path, **session_options)
    session.report(format_machine(session.machine))
    if path := session.peer_results_path:
        session.report(f"**The peers' results are reused from {path.name}, not measured in this run.**")

    runners = SUITES | {"random": partial(SUITES["random"], seed=seed), "race": partial(SUITES["race"], mnist=mnist)}
    for name in suite_names or ["reference"]:
        runners[name](session)

    for failure in session.failures:
        session.report(f"**{failure['mode']} failed** on {failure['case']}.")
    click.echo(f"Wrote {output_path}", err=True)
    sys.exit(any(failure["mode"] == "fastconv" for failure in session.failures))


if __name__ == "__main__":
    main()

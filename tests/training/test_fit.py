import gc
import runpy
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fastconv as fc
from fastconv.training.seeds import make_sample_keys
from tests.training.helpers import (
    STOCHASTIC_RUN,
    ActionCallback,
    assert_weights_equal,
    get_untimed_logs,
    make_blobs,
    make_images,
    make_mlp,
    make_stochastic_model,
)


def test_results_depend_on_seed_and_not_on_thread_count():
    x, y = make_images()
    models = [make_stochastic_model() for _ in range(3)]
    first = models[0].fit(x, y, **STOCHASTIC_RUN, threads=1)
    assert get_untimed_logs(models[1].fit(x, y, **STOCHASTIC_RUN, threads=2)) == get_untimed_logs(first)
    assert_weights_equal(models[0], models[1])
    assert get_untimed_logs(models[2].fit(x, y, **{**STOCHASTIC_RUN, "seed": 6})) != get_untimed_logs(first)


def test_sample_keys_are_unique_and_independent_of_step_range():
    keys = make_sample_keys(3, 0, 100, 64)
    assert len(np.unique([keys, make_sample_keys(4, 0, 100, 64)])) == 2 * keys.size and keys.min() >= 0
    np.testing.assert_array_equal(make_sample_keys(3, 40, 2, 10), keys[40:42, :10])


def test_second_fit_reuses_plan_and_resets_optimizer():
    x, y = make_images()
    model = make_stochastic_model()
    start = model.state_dict()
    first = model.fit(x, y, **STOCHASTIC_RUN)
    runner = model._cache.step_runner
    model.load_state_dict(start)
    assert get_untimed_logs(model.fit(x, y, **STOCHASTIC_RUN)) == get_untimed_logs(first)
    assert model._cache.step_runner is runner


def test_history_logs_weighted_means_over_all_samples(capsys):
    x, y = make_blobs(101)
    model = make_mlp()
    weights = np.linspace(0, 2, 101)
    validation = make_blobs(30, seed=1)
    history = model.fit(x, y, epochs=2, lr=0.0, sample_weight=weights, validation_data=validation, verbose=True)
    expected = model.evaluate(x, y, sample_weight=weights) | {
        f"val_{k}": v for k, v in model.evaluate(*validation).items()
    }
    assert get_untimed_logs(history)[1] == pytest.approx({"epoch": 2, "lr": 0.0, **expected}, rel=1e-5)
    losses = -np.log(model.predict_proba(x)[np.arange(101), y])
    assert expected["loss"] == pytest.approx(np.average(losses, weights=weights), rel=1e-5)
    assert history.samples_seen == 202 and history.train_seconds == pytest.approx(sum(history["seconds"]))
    assert "epoch 2/2  loss" in capsys.readouterr().err


def test_validation_split_is_stratified_and_excluded_from_training():
    x = np.eye(40, dtype=np.float32)
    y = np.repeat([0, 1], [30, 10])
    model = fc.Sequential([fc.Dense(2)], (40,), seed=0)
    before = model.state_dict()["0.weight"]
    model.fit(x, y, validation_split=0.2, epochs=2)
    is_untrained = (model.state_dict()["0.weight"] == before).all(0)
    assert np.bincount(y[is_untrained]).tolist() == [6, 2]


def test_balanced_class_weights():
    x = np.zeros((100, 5), np.float32)
    y = np.repeat(["rare", "usual"], [10, 90])
    for class_weight, probability in (None, 0.1), ("balanced", 0.5), ({"rare": 81}, 0.9):
        model = make_mlp(2)
        model.fit(x, y, class_weight=class_weight, epochs=150, batch_size=100, lr=0.03)
        assert model.predict_proba(x[:1])[0, 0] == pytest.approx(probability, abs=0.01)


def test_early_stopping_restores_best_weights():
    x, y = make_blobs()
    validation = x, (y + 1) % 3  # every epoch makes this worse
    best = make_mlp()
    best.fit(x, y, epochs=1, lr=0.01)
    for callbacks in (
        [fc.EarlyStopping(patience=2), fc.KeepBest()],
        [fc.EarlyStopping(patience=2, restore_best_weights=True)],
    ):
        model = make_mlp()
        history = model.fit(x, y, epochs=9, lr=0.01, validation_data=validation, callbacks=callbacks)
        assert history["epoch"] == [1, 2, 3] and not history.interrupted
        assert_weights_equal(model, best)
    with pytest.raises(fc.FastconvError, match="give validation_data"):
        model.fit(x, y, callbacks=[fc.KeepBest()])


def test_on_train_end_is_called_after_an_exception():
    events = []

    class Recorder(fc.Callback):
        def on_train_begin(self, run):
            events.append((run.step, run.total_steps, run.epochs, run.threads > 0))

        def on_train_end(self, run):
            events.append((run.step, run.epoch))

    with pytest.raises(ZeroDivisionError):
        make_mlp().fit(*make_blobs(), epochs=3, callbacks=[ActionCallback(lambda run: 1 / 0, epoch=2), Recorder()])
    assert events == [(0, 12, 3, True), (8, 2)]


def test_profiler_reports_layers(tmp_path):
    profiler = fc.Profiler()
    fc.models.lenet5().fit(np.zeros((64, 28, 28), np.uint8), np.arange(64) % 10, epochs=1, callbacks=[profiler])
    profiler.save_trace(tmp_path / "trace.json")
    assert "C3" in profiler.table() and profiler.rows() and (tmp_path / "trace.json").stat().st_size


def test_arrays_iterables_and_train_on_batch_give_identical_weights():
    x, y = make_images()
    batches = [(x[i : i + 20], y[i : i + 20]) for i in range(0, len(x), 20)]
    from_arrays, from_list, from_iterator, from_steps = (make_stochastic_model() for _ in range(4))
    history = from_arrays.fit(x, y, epochs=2, batch_size=20, shuffle=False)
    assert get_untimed_logs(from_list.fit(batches, epochs=2)) == get_untimed_logs(history)
    from_iterator.fit(iter(batches * 2), epochs=2, steps_per_epoch=len(batches))
    logs = [from_steps.train_on_batch(*batch, optimizer=fc.Adam()) for batch in batches * 2]
    for model in from_list, from_iterator, from_steps:
        assert_weights_equal(model, from_arrays)
    assert logs[-2]["loss"] < logs[0]["loss"]


def test_larger_batch_preserves_optimizer_state():
    x, y = make_blobs()
    growing = make_mlp()
    fixed = make_mlp()
    growing.train_on_batch(x[:5], y[:5], lr=0.1)
    fixed.train_on_batch(x, y, lr=0.1, sample_weight=np.arange(len(x)) < 5)
    for model in growing, fixed:
        model.train_on_batch(x, y, lr=0.05)
    np.testing.assert_allclose(growing(x), fixed(x), atol=1e-4)


def test_iterator_trains_for_one_epoch():
    batches = [make_blobs(seed=seed) for seed in range(3)]
    assert make_mlp().fit(iter(batches))["epoch"] == [1]
    with pytest.raises(fc.FastconvError, match="gives its batches once"):
        make_mlp().fit(iter(batches), epochs=2)
    with pytest.raises(fc.FastconvError, match="give steps_per_epoch"):
        make_mlp().fit(iter(batches), schedule="cosine")
    with pytest.raises(fc.FastconvError, match="ran out before epoch 2"):
        make_mlp().fit(iter(batches), epochs=2, steps_per_epoch=3)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
def test_non_finite_value_is_rejected_with_sample_index(value):
    x, y = make_blobs(50_000)
    model = make_mlp()
    x = x.astype(np.float64)
    x[43_210, 2] = value
    for call in model.predict, lambda x: model.fit(x, y), lambda x: model.fit(*make_blobs(), validation_data=(x, y)):
        with pytest.raises(fc.FastconvError, match="sample 43210 of"):
            call(x)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_memory_map_is_not_copied(tmp_path, dtype):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", dtype, (10_000, 1, 50, 50))
    model = fc.Sequential([fc.Flatten(), fc.Dense(2)], (1, 50, 50))
    y = np.arange(len(x)) % 2
    model.fit(x[:64], y[:64], epochs=1, validation_split=0.5)
    tracemalloc.start()
    model.fit(x, y, epochs=1, validation_split=0.5, checkpoint=tmp_path / "c")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 3


def test_repeated_calls_do_not_leak_memory():
    x, y = make_blobs()
    model = make_mlp()

    def measure_memory(calls):
        for call in range(calls):
            model.fit(x, y, epochs=1, batch_size=8 + call % 3)
            model.predict(x[: 1 + call % 40])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    measure_memory(42)
    tracemalloc.start()
    before = measure_memory(42)
    after = measure_memory(126)
    tracemalloc.stop()
    assert after - before < 50_000


def test_models_train_concurrently_in_threads():
    x, y = make_images()

    def train_model(_):
        model = make_stochastic_model()
        model.fit(x, y, **STOCHASTIC_RUN)
        return model

    with ThreadPoolExecutor(3) as pool:
        for model in pool.map(train_model, range(3)):
            assert_weights_equal(model, train_model(0))


def test_preset_converges_with_batch_size_one(digits):
    x, y = digits
    model = fc.models.lenet5()
    model.fit(x, y, batch_size=1, epochs=2)
    assert model.evaluate(x, y)["accuracy"] > 0.85


@pytest.mark.parametrize(
    "recipe_optimizer, overrides, expected",
    [
        (fc.SGD(0.1), {"batch_size": 8}, 0.025),
        (fc.SGD(0.1), {"batch_size": 8, "optimizer": "sgd"}, 0.025),
        (fc.AdamW(0.1), {"batch_size": 8}, 0.05),
        (fc.SGD(0.1), {"batch_size": 64}, 0.1),
        (fc.SGD(0.1), {"batch_size": 8, "lr": 0.1}, 0.1),
        (fc.SGD(0.1), {"batch_size": 8, "optimizer": fc.SGD(0.1)}, 0.1),
        (fc.SGD(0.1), {"batch_size": 8, "optimizer": "adam"}, 1e-3),
        (fc.SDLM(1e-3), {"batch_size": 8}, 1e-3),
        (None, {"batch_size": 8}, 1e-3),
    ],
)
def test_smaller_batch_size_scales_only_the_recipe_lr(recipe_optimizer, overrides, expected):
    model = make_mlp()
    model.recipe = recipe_optimizer and fc.Recipe(batch_size=32, optimizer=recipe_optimizer)
    assert model.fit(*make_blobs(), epochs=1, **overrides)["lr"] == pytest.approx([expected])


def test_sdlm_defaults_to_paper_recipe(digits):
    x, y = digits
    model = fc.models.lenet5()
    history = model.fit(x, y, optimizer="sdlm", callbacks=[ActionCallback(fc.Run.stop, epoch=3)])
    assert (history.recipe.epochs, history.recipe.batch_size, model.loss.name) == (20, 1, "rbf_mse")
    assert history["lr"] == pytest.approx([5e-4, 5e-4, 2e-4]) and history["accuracy"][-1] > 0.9

    for init, expected_init in ("pytorch", "he"), ("paper", "paper"):
        untrained = fc.models.lenet5(init=init)
        untrained.fit(x, y, optimizer="sdlm", epochs=0)
        assert_weights_equal(untrained, fc.models.lenet5(init=expected_init))
    trained = model.state_dict()["F6.weight"]
    model.fit(x, y, optimizer="sdlm", epochs=0)
    np.testing.assert_array_equal(model.state_dict()["F6.weight"], trained)


def test_custom_layer_and_loss_train_resume_and_load(digits, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_layer.py"))
    x, y = digits
    model = example["build_model"]()
    path = tmp_path / "c"
    model.fit(x, y, epochs=3, lr=0.005, checkpoint=path, callbacks=[ActionCallback(fc.Run.interrupt, epoch=1)])
    model = example["build_model"]()
    model.fit(x, y, checkpoint=path, resume=True)
    assert model.evaluate(x, y)["accuracy"] > 0.9 and (model.state_dict()["2.weight"] != 0.25).all()
    with pytest.raises(fc.FastconvError, match="custom class 'PReLU'"):
        fc.load(path)
    assert fc.load(path, custom=[example["PReLU"], example["SquaredHinge"]]).evaluate(x, y) == model.evaluate(x, y)

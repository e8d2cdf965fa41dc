"""The model: a graph with its preprocessing, loss and classes, and the API to train, run and store it."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from fastconv.data.splitting.record import SampleRecord
from fastconv.errors import FastconvError
from fastconv.formats.archive import JsonObject, NamedArrays, translate_read_errors
from fastconv.formats.atomic import PathLike
from fastconv.formats.checkpoint_schema import PROVENANCE_NOTE, RECIPE_NOTE
from fastconv.formats.model_spec import ModelSpec
from fastconv.formats.native import read_model, write_model
from fastconv.formats.weights import assign_weights, copy_weights
from fastconv.graph import Augmentation, CustomLoss, Flatten, Graph, Input, Layer, Loss, Node, Preprocessing, Shape
from fastconv.graph.layer import check_channels_first, validate_int
from fastconv.graph.mutation import ReadOnlyList, Revision
from fastconv.training.arrays import Array
from fastconv.training.callbacks import Callback, EpochPrinter
from fastconv.training.config import FitArguments
from fastconv.training.data_encoder import RawBatch
from fastconv.training.distributed import Communicator, ProcessGroup
from fastconv.training.evaluator import Evaluator, prepare_evaluation
from fastconv.training.fit import fit_model
from fastconv.training.function_schedule import ScheduleLike
from fastconv.training.history import History
from fastconv.training.inference import InferencePipeline
from fastconv.training.metrics import Metrics
from fastconv.training.objective import Label, LossLike, Objective, parse_loss
from fastconv.training.optimizers import Optimizer
from fastconv.training.provenance import Provenance, compute_weight_checksum
from fastconv.training.recipe import Recipe
from fastconv.training.sample_set import ClassWeight, SampleSet, validate_weights
from fastconv.training.single_step import SingleStepSession
from fastconv.training.step_runner import StepRunner
from fastconv.training.summary import count_graph_connections, count_graph_parameters, format_summary
from fastconv.training.transforms import make_fully_convolutional, replace_head, resize_graph

if TYPE_CHECKING:
    from fastconv.executor import Predictor

type LayerKey = str | int | Layer | Node  # a layer's name or index, the layer, or one of its nodes
type TorchModule = Any  # a torch.nn.Module; PyTorch is optional
type AttributeValue = Any  # of any attribute of a Model

# Attributes that have an effect in other libraries and would be ignored here, each with a hint.
UNSUPPORTED_ATTRIBUTES = {
    "trainable": "set layer.trainable for each of model.layers",
    "stop_training": "call run.stop() in the callback",
    **dict.fromkeys(
        ("optimizer", "lr", "learning_rate", "epochs", "batch_size", "schedule", "augmentation"),
        "pass it to fit, or set model.recipe",
    ),
}
UNSUPPORTED_METHODS = {
    "compile": "pass optimizer and loss to fit",
    "add": "pass all the layers to fc.Sequential",
    **dict.fromkeys(("train", "eval"), "fit and train_on_batch run in training mode, and all other calls in inference"),
    **dict.fromkeys(("to", "cpu", "cuda"), "a model always runs on the CPU, in float32"),
    **dict.fromkeys(("parameters", "get_weights", "save_weights"), "use state_dict, or save"),
    **dict.fromkeys(("set_weights", "load_weights"), "use load_state_dict, or fc.load"),
    "get_layer": "use model.node(name).layer",
    "count_params": "use count_parameters",
}
INFERENCE_ATTRIBUTES = ("preprocessing", "loss", "task", "classes")  # a change invalidates the InferencePipeline


@dataclass
class _Cache:
    """Compiled plans and optimizer state, which are neither copied nor saved."""

    revision: int | None = None
    layer_revisions: list[int] | None = None
    predictors: dict[Node, Predictor] = field(default_factory=dict)
    pipeline: InferencePipeline | None = None
    step_runner: StepRunner | None = None  # of the last fit
    step_session: SingleStepSession | None = None

    def take_step_runner(self) -> StepRunner | None:
        """Remove the runner, so that one that fails in a fit is not used again."""
        runner = self.step_runner
        self.step_runner = None
        return runner


class Model:
    """The layers between `input`, from fc.Input, and `output`. `seed` determines their initial weights.

    `preprocessing` is applied by every call. `loss` and `recipe` are the defaults of `fit`.
    `task` and `classes` are inferred from the first labels unless given. `notes` is JSON that is saved with the model.
    `channels_first` confirms an input shape that looks like (H, W, C), such as (32, 32, 3) for 32 channels.
    """

    def __init__(
        self,
        input: Node,
        output: Node,
        *,
        seed: int | None = None,
        preprocessing: Preprocessing | None = None,
        loss: LossLike = None,
        recipe: Recipe | None = None,
        task: str | None = None,
        classes: Iterable[Label] | None = None,
        channels_first: bool = False,
    ) -> None:
        if not isinstance(output, Node):
            raise FastconvError(f"the output must be the result of calling a layer, not {output!r:.100}")
        self.graph = Graph(output)
        if self.graph.input is not input:
            raise FastconvError(f"the output does not come from this input: output={output}, input={input!r:.100}")
        first_layers = [node.layer for node in self.graph.nodes if input in node.inputs]
        if not channels_first and not all(isinstance(layer, Flatten) for layer in first_layers):
            check_channels_first(input.shape)
        self.graph.seed_parameters(None if seed is None else validate_int("seed", seed, 0))
        self.preprocessing = preprocessing or Preprocessing()
        self.loss: Loss | CustomLoss | None = parse_loss(loss)
        self.provenance = Provenance()
        self.recipe = recipe
        self.task = task
        self.classes: list[Label] | None = None if classes is None else list(classes)
        self.notes: JsonObject = {}
        self.history: History | None = None  # of the last fit, even if it was interrupted
        self._cache = _Cache()  # last: __setattr__ validates assignments from here on
        self.to_spec().validate()

    def __setattr__(self, name: str, value: AttributeValue) -> None:
        if name in UNSUPPORTED_ATTRIBUTES or (name == "graph" and name in vars(self)):
            hint = UNSUPPORTED_ATTRIBUTES.get(name, "build a new model")
            raise FastconvError(f"model.{name} cannot be assigned; {hint}")
        if name == "task" and self.provenance.is_task_inferred:
            self.provenance = replace(self.provenance, is_task_inferred=False)
        elif name == "loss":
            value = parse_loss(value)
        elif name == "classes" and value is not None:
            value = [label.item() if isinstance(label, np.generic) else label for label in value]
        if name in INFERENCE_ATTRIBUTES and "_cache" in vars(self) and value != vars(self)[name]:
            replace(self.to_spec(), **{name: value}).validate()
            self._cache.pipeline = None
            if name == "preprocessing":
                self._cache.predictors = {}
        super().__setattr__(name, value)

    if not TYPE_CHECKING:  # it would hide misspelt attributes from a type checker

        def __getattr__(self, name: str) -> NoReturn:
            hint = f"; {UNSUPPORTED_METHODS[name]}" if name in UNSUPPORTED_METHODS else ""
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{hint}", name=name, obj=self)

    def __getstate__(self) -> dict[str, AttributeValue]:
        # The nodes come first and in topological order, so that pickling does not recurse as deep as the graph.
        return {"_nodes": self.graph.nodes, **vars(self), "_cache": None}

    def __setstate__(self, state: dict[str, AttributeValue]) -> None:
        vars(self).update(state, _cache=_Cache())
        if "provenance" not in state:  # a pickle of release 0.1.0
            self.provenance = Provenance(is_from_first_release=self.task is not None)
            for node in self.graph.nodes:
                if node.layer:
                    node.layer.register_use(tuple(source.shape for source in node.inputs))

    # Structure

    @property
    def input(self) -> Node:
        return self.graph.input

    @property
    def output(self) -> Node:
        return self.graph.output

    @property
    def input_shape(self) -> Shape:
        """The shape of a raw sample. Preprocessing may pad it to that of the graph, `input.shape`."""
        return self.preprocessing.raw_shape or self.input.shape

    @property
    def output_shape(self) -> Shape:
        return self.output.shape

    @property
    def layers(self) -> list[Layer]:
        return ReadOnlyList(self.graph.layers.values())

    def node(self, layer: LayerKey) -> Node:
        """The output of a layer, given as itself, by name or by index; its last use if it has several."""
        if isinstance(layer, Node) and layer in self.graph.nodes:
            return layer
        layers_by_key: dict[LayerKey, Layer] = {}
        for index, (name, candidate) in enumerate(self.graph.layers.items()):
            layers_by_key |= dict.fromkeys((name, index, index - len(self.graph.layers), candidate), candidate)
        if layer not in layers_by_key:
            raise FastconvError(f"the model has no layer {layer!r:.100}; it has {list(self.graph.layers)!r:.300}")
        return next(node for node in reversed(self.graph.nodes) if node.layer is layers_by_key[layer])

    def count_parameters(self) -> int:
        """Weights, including frozen ones, but not running statistics, absent connections or fixed centres."""
        return count_graph_parameters(self.graph)

    def count_connections(self) -> int:
        return count_graph_connections(self.graph)

    def summary(self, file: TextIO | None = None) -> None:
        """Print each layer's output shape, parameters and connections. It allocates no weights."""
        print(self, file=file)

    def __str__(self) -> str:
        return format_summary(self.graph)

    def __repr__(self) -> str:
        shapes = f"{self.input_shape} -> {self.output_shape}"
        return f"<{type(self).__name__} {shapes}, {self.count_parameters():,} parameters>"

    # Training

    def fit(
        self,
        x: ArrayLike | Iterable[RawBatch],
        y: ArrayLike | None = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        optimizer: Optimizer | str | None = None,
        lr: float | None = None,
        loss: LossLike = None,
        schedule: ScheduleLike = None,
        augmentation: Augmentation | bool | None = None,
        shuffle: bool = True,
        seed: int | None = 0,
        threads: int | None = None,
        verbose: bool = False,
        validation_data: tuple[ArrayLike | None, ...] | None = None,
        validation_split: float = 0.0,
        class_weight: ClassWeight = None,
        sample_weight: ArrayLike | None = None,
        steps_per_epoch: int | None = None,
        callbacks: Iterable[Callback] = (),
        checkpoint: PathLike | None = None,
        resume: bool = False,
        comm: Communicator = None,
    ) -> History:
        """Train from the current weights with a new optimizer: on arrays, or on an iterable of (x, y) batches.

        A setting left at None comes from the model's recipe and loss; `augmentation=False` disables the recipe's.
        `seed` and the model's step count determine the order, dropout and augmentation, so these differ from call to
        call. `checkpoint` is written after every epoch and on an interruption, and `resume=True` continues exactly
        from it, with its settings. With an mpi4py `comm`, every rank passes the same arguments, and `batch_size` is
        the global batch size.
        """
        arguments = FitArguments(
            epochs=epochs,
            batch_size=batch_size,
            optimizer=optimizer,
            lr=lr,
            loss=loss,
            schedule=schedule,
            augmentation=augmentation,
            shuffle=shuffle,
            seed=seed,
            threads=threads,
            validation_data=validation_data,
            validation_split=validation_split,
            class_weight=class_weight,
            sample_weight=sample_weight,
            steps_per_epoch=steps_per_epoch,
            callbacks=[*callbacks, EpochPrinter()] if verbose else list(callbacks),
            checkpoint=checkpoint,
            resume=resume,
        )
        group = ProcessGroup(comm)
        with group.abort_on_local_error():
            state = fit_model(self, x, y, arguments, group, self._cache.take_step_runner())
        self._cache.step_runner = state.runner
        return state.history

    def train_on_batch(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        optimizer: Optimizer | str | None = None,
        lr: float | None = None,
        loss: LossLike = None,
        sample_weight: ArrayLike | None = None,
        augmentation: Augmentation | bool | None = None,
        seed: int = 0,
        threads: int | None = None,
    ) -> Metrics:
        """Take one step, and return the loss and accuracy before it.

        `optimizer`, `lr`, `loss` and `augmentation` keep their last given values. The optimizer state persists from
        call to call, until a setting other than `lr` changes.
        """
        if self._cache.step_session is None:
            self._cache.step_session = SingleStepSession(self)
        batch = x, y, sample_weight
        return self._cache.step_session.train_on_batch(
            self, batch, optimizer=optimizer, lr=lr, loss=loss, augmentation=augmentation, seed=seed, threads=threads
        )

    @property
    def sample_record(self) -> SampleRecord:
        """Hashes of the samples that have influenced the weights. Assign None to clear them."""
        return self.provenance.samples

    @sample_record.setter
    def sample_record(self, record: SampleRecord | None) -> None:
        provenance = self.provenance.clear_samples()
        self.provenance = provenance if record is None else replace(provenance, samples=record)

    # Inference

    @property
    def inference(self) -> InferencePipeline:
        """The pipeline for the model's current settings. It is cached until one of them changes."""
        cache = self._cache
        if cache.revision != (revision := Revision.current):
            if cache.layer_revisions != (layer_revisions := self.graph.get_revisions()):
                cache.pipeline = None
                cache.predictors = {}
            cache.layer_revisions = layer_revisions
            cache.revision = revision
        pipeline = cache.pipeline
        if (
            pipeline is None
            or pipeline.validator.feature_names != self.provenance.feature_names
            or pipeline.objective.classes != self.classes  # the list may have been edited in place
        ):
            self.to_spec().validate()
            objective = Objective(self.graph, self.loss, self.task, self.classes and list(self.classes))
            pipeline = InferencePipeline(objective, self.preprocessing, self.provenance, cache.predictors)
            cache.pipeline = pipeline
        return pipeline

    def __call__(self, x: ArrayLike, *, threads: int | None = None) -> Array:
        """The raw outputs, float32 (N, *output_shape)."""
        pipeline = self.inference
        x = pipeline.validator.validate_samples(x, require_finite=False)
        return pipeline.compute_outputs(self.graph.output, x, threads)

    def activations(self, x: ArrayLike, layer: LayerKey, *, threads: int | None = None) -> Array:
        """The output of any layer."""
        pipeline = self.inference
        node = self.node(layer)
        return pipeline.compute_outputs(node, pipeline.validator.validate_samples(x, require_finite=False), threads)

    def predict(
        self,
        x: ArrayLike,
        *,
        reject_gap: float | None = None,
        reject_distance: float | None = None,
        threads: int | None = None,
    ) -> Array:
        """Labels as they were given; 0 or 1 for each output of a multilabel model; values for regression.

        With rejection the result is a masked array. It masks samples whose two best scores are less than
        `reject_gap` apart, or whose nearest RBF centre is further than `reject_distance`.
        """
        pipeline = self.inference
        scores = pipeline.compute_scores(pipeline.validator.validate_samples(x), threads)
        predictions = pipeline.decoder.decode_predictions(scores)
        if reject_gap is None and reject_distance is None:
            return predictions
        is_rejected = pipeline.decoder.compute_rejection_mask(scores, reject_gap, reject_distance)
        return np.ma.masked_array(predictions, is_rejected)

    def predict_proba(self, x: ArrayLike, *, threads: int | None = None) -> Array:
        """A probability for each of `classes` (two for a binary model), or for each label of a multilabel one."""
        pipeline = self.inference
        scores = pipeline.compute_scores(pipeline.validator.validate_samples(x), threads)
        return pipeline.decoder.compute_probabilities(scores)

    def evaluate(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        loss: LossLike = None,
        sample_weight: ArrayLike | None = None,
        reject_gap: float | None = None,
        reject_distance: float | None = None,
        threads: int | None = None,
        comm: Communicator = None,
    ) -> Metrics:
        """loss and accuracy, and exact_match for multilabel; for regression loss, mae, rmse and r2.

        Rejection adds the fraction `rejected`, and the `accepted_accuracy` of the other samples.
        """
        group = ProcessGroup(comm)
        with group.abort_on_local_error():
            x = self.inference.validator.validate_samples(x, group=group)
            with group.share_errors():
                pipeline, targets = prepare_evaluation(self, y, len(x), loss)
                samples = SampleSet(x, targets, validate_weights(sample_weight, len(x)))
            evaluator = Evaluator(pipeline, group.resolve_thread_count(threads), group, reject_gap, reject_distance)
            return evaluator.evaluate(samples) or {}

    # Transforms

    def with_head(self, outputs: int, *, freeze: bool = False, seed: int | None = None) -> Model:
        """A copy for fine-tuning, with a new last layer of `outputs` units. `freeze` freezes all the others."""
        output = replace_head(self.graph, outputs, freeze)
        input = Graph(output).input
        model = Model(
            input, output, seed=seed, preprocessing=self.preprocessing, recipe=self.recipe, channels_first=True
        )
        model.provenance = replace(self.provenance, target_names=None, target_offset=None, is_task_inferred=False)
        model.notes = copy.deepcopy(self.notes)
        return model

    def resize(self, input_shape: Shape) -> Model:
        """A copy with the same weights for samples of another height and width, or length. They are not padded."""
        graph = Graph(resize_graph(self.graph, Input(input_shape).shape))
        spec = self.to_spec()
        notes = copy.deepcopy(spec.notes)
        preprocessing = replace(spec.preprocessing, raw_shape=None)
        model = Model.from_spec(replace(spec, graph=graph, preprocessing=preprocessing, notes=notes))
        if model.input_shape != self.input_shape:
            model.provenance = replace(model.provenance, feature_names=None)
        return model

    def slide_over(self, input_shape: Shape) -> Model:
        """A copy that takes larger samples, and gives (outputs, rows, columns): the outputs of every window.

        Samples smaller than the graph's input along any axis get the padding that the model's own samples get.
        """
        shape = Input(input_shape).shape
        raw_shape = None
        is_smaller = any(new < old for new, old in zip(shape, self.input.shape, strict=False))
        if self.preprocessing.raw_shape and is_smaller:
            raw_shape = shape
            sizes = zip(raw_shape, self.input.shape, self.input_shape, strict=False)
            shape = tuple(size + padded - unpadded for size, padded, unpadded in sizes)
        graph = Graph(make_fully_convolutional(self.graph, shape))
        preprocessing = replace(self.preprocessing, raw_shape=raw_shape)
        objective = self.inference.objective
        model = Model.from_spec(ModelSpec(graph, preprocessing, objective.loss, objective.classes, objective.task))
        model.provenance = self.provenance
        return model

    # Serialisation

    def state_dict(self) -> NamedArrays:
        """Copies of the weights and running statistics, with PyTorch's keys and layouts."""
        return copy_weights(self.graph)

    def load_state_dict(self, state: Mapping[str, ArrayLike], strict: bool = True) -> None:
        """Loading the weights from before the model's first step also resets its step count and sample record."""
        assign_weights(self.graph, state, strict)
        if self.provenance.step_count and compute_weight_checksum(self.graph) == self.provenance.initial_checksum:
            self.provenance = self.provenance.clear_samples().with_step_count(0)

    def copy_to(self, module: TorchModule) -> None:
        """Write the weights and running statistics into a torch.nn.Module, in place, by their state_dict keys."""
        from fastconv.formats.torch.state import write_state

        write_state(self.graph, module)

    def to_spec(self) -> ModelSpec:
        """What a model file stores. The recipe and the provenance become notes."""
        notes = self.notes if self.recipe is None else {**self.notes, RECIPE_NOTE: self.recipe.to_dict()}
        if self.provenance or self.task:
            notes = {**notes, PROVENANCE_NOTE: self.provenance.to_dict()}
        return ModelSpec(self.graph, self.preprocessing, self.loss, self.classes, self.task, notes)

    @staticmethod
    def from_spec(spec: ModelSpec) -> Model:
        notes = dict(spec.notes)
        model = Model(
            spec.graph.input,
            spec.graph.output,
            preprocessing=spec.preprocessing,
            loss=spec.loss,
            recipe=Recipe.from_dict(notes.pop(RECIPE_NOTE)) if RECIPE_NOTE in notes else None,
            task=spec.task,
            classes=spec.classes,
            channels_first=True,
        )
        if PROVENANCE_NOTE in notes:
            model.provenance = Provenance.from_dict(notes.pop(PROVENANCE_NOTE))
        elif spec.task is not None:
            sample_format = notes["format"] if isinstance(notes.get("format"), dict) else {}  # written by the command
            feature_names = list(map(str, sample_format.get("columns") or ())) or None
            model.provenance = Provenance(feature_names=feature_names, is_from_first_release=True)
        model.notes = notes
        return model

    def save(self, path: PathLike) -> None:
        """Write a safetensors file, atomically."""
        if Path(path).suffix.lower() == ".onnx":
            raise FastconvError(f"save() writes safetensors; for {path}, use export()")
        write_model(self.to_spec(), path)

    def export(self, path: PathLike) -> None:
        """Write an ONNX file, with the preprocessing and the class names."""
        from fastconv.formats.onnx.exporter import write_onnx

        write_onnx(self.to_spec(), path, self.provenance.target_offset)


class ModelSettings(TypedDict, total=False):
    """The keyword arguments of Model, other than `seed`."""

    preprocessing: Preprocessing | None
    loss: LossLike
    recipe: Recipe | None
    task: str | None
    classes: Iterable[Label] | None
    channels_first: bool


class Sequential(Model):
    """A linear stack of layers, on samples of `input_shape` or of a leading fc.Input. The keywords are Model's."""

    def __init__(
        self,
        layers: Iterable[Layer | Node] = (),
        input_shape: Shape | None = None,
        seed: int | None = None,
        **settings: Unpack[ModelSettings],
    ) -> None:
        layers = list(layers)
        if input_shape is None and layers and isinstance(layers[0], Node) and layers[0].layer is None:
            input_shape = layers[0].shape
            del layers[0]
        if input_shape is None:
            raise FastconvError(
                "Sequential needs all its layers and the shape of one sample, channels first: "
                "fc.Sequential([...], input_shape=(1, 28, 28))"
            )
        input = Input(input_shape)
        output = input
        for index, layer in enumerate(layers):
            if not isinstance(layer, Layer):
                raise FastconvError(f"layer {index} must be a layer, such as fc.ReLU(), not {layer!r:.100}")
            try:
                output = layer(output)
            except FastconvError as error:
                raise type(error)(f"layer {index}: {error}") from None
        super().__init__(input, output, seed=seed, **settings)


def load(
    path: PathLike, custom: Iterable[type | Layer | CustomLoss] = (), *, input_shape: Shape | None = None
) -> Model:
    """Read a model, a checkpoint's model or an ONNX file. `custom` has the classes of your own layers and losses.

    `input_shape` resizes the model, and gives the sizes that an ONNX file leaves dynamic.
    """
    input_shape = None if input_shape is None else Input(input_shape).shape
    if Path(path).suffix.lower() == ".onnx":
        from fastconv.formats.onnx.importer import read_onnx

        spec = read_onnx(path, input_shape)
    else:
        spec = read_model(path, custom)
    with translate_read_errors(path):
        model = Model.from_spec(spec)
    return model if input_shape in (None, model.input_shape) else model.resize(input_shape)


def from_torch(module: TorchModule, input_shape: Shape, **settings: Unpack[ModelSettings]) -> Model:
    """A model that computes what a torch.nn.Module does, with a copy of its weights under the same state_dict keys.

    `input_shape` is that of one sample. The keyword arguments are Model's.
    """
    from fastconv.formats.torch.importer import read_module

    graph = read_module(module, input_shape)
    settings["channels_first"] = True  # the module has run on this shape
    return Model(graph.input, graph.output, **settings)

"""From the x and y of `fit` to a batch iterator and a validation set."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv.data.hashing import Hashes, hash_samples
from fastconv.data.splitting.record import MAX_HASH_COUNT
from fastconv.data.splitting.stratified import split_by_position, split_validation
from fastconv.errors import FastconvError
from fastconv.training.arrays import Array, compute_fingerprint
from fastconv.training.batch_iterators import ArrayBatchIterator, BatchIterator, StreamBatchIterator
from fastconv.training.config import FitArguments, TrainConfig, resolve_stream_config
from fastconv.training.data_encoder import DataEncoder, RawBatch
from fastconv.training.distributed import ProcessGroup
from fastconv.training.protocol import TrainableModel
from fastconv.training.sample_set import SampleSet, apply_class_weights

type FitInput = Any  # the x of `fit`: an array of samples, or an iterable of RawBatch


class FitData(NamedTuple):
    batches: BatchIterator
    validation: SampleSet | None


def is_batch_stream(x: FitInput, y: ArrayLike | None) -> bool:
    return y is None and isinstance(x, Iterable) and not hasattr(x, "__array__")


def prepare_arrays(
    x: ArrayLike,
    y: ArrayLike | None,
    arguments: FitArguments,
    config: TrainConfig,
    encoder: DataEncoder,
    group: ProcessGroup,
) -> tuple[TrainConfig, FitData]:
    """Collective. The config gains the data's fingerprint if the run has a checkpoint."""
    training, validation = encoder.encode((x, y, arguments.sample_weight), arguments.validation_data)
    if arguments.steps_per_epoch is not None:
        message = f"steps_per_epoch={arguments.steps_per_epoch} is for an iterable of batches; arrays are used whole"
        group.raise_on_all(FastconvError(message))
    if config.validation_split:
        training, validation = _split_and_record(training, config, encoder, group)
    else:
        _record_training_set(training, encoder, group)
    with group.share_errors():
        training = apply_class_weights(training, encoder.objective, arguments.class_weight)
    if config.checkpoint_path is not None:
        data_fingerprint = _compute_data_fingerprint(training, validation, group)
        if arguments.resume and data_fingerprint != config.data_fingerprint:
            cause = "the data has changed: x, y, their weights and the validation data must be as they were"
            group.raise_on_all(FastconvError(f"cannot resume {config.checkpoint_path}: {cause}"))
        config = replace(config, data_fingerprint=data_fingerprint)
    batches = ArrayBatchIterator(training, config.recipe.batch_size, config.shuffle, config.stream_seed)
    return config, FitData(batches, validation)


def prepare_stream(
    stream: Iterable[RawBatch],
    arguments: FitArguments,
    config: TrainConfig,
    encoder: DataEncoder,
    model: TrainableModel,
) -> tuple[TrainConfig, FitData]:
    """Collective. Reads the first batch. Later batches may add classes, so each updates `model` as it is read."""
    _check_stream_arguments(arguments, config)
    validation = None

    def encode_first(batch: RawBatch) -> SampleSet:
        nonlocal validation
        samples, validation = encoder.encode(batch, arguments.validation_data)
        encoder.record_probes(samples.x)
        return apply_class_weights(samples, encoder.objective, arguments.class_weight)

    def encode_next(batch: RawBatch) -> SampleSet:
        samples, _ = encoder.encode(batch)
        encoder.provenance = encoder.provenance.with_step_count(model.provenance.step_count)
        encoder.update_model(model)
        return apply_class_weights(samples, encoder.objective, arguments.class_weight)

    batches = StreamBatchIterator(stream, encode_first, encode_next, arguments.steps_per_epoch, config.prior_steps)
    config = resolve_stream_config(arguments, config, batches.steps_per_epoch, batches.is_single_pass)
    return config, FitData(batches, validation)


def _check_stream_arguments(arguments: FitArguments, config: TrainConfig) -> None:
    conflicts = {
        f"validation_split={arguments.validation_split}": arguments.validation_split,
        "sample_weight": arguments.sample_weight is not None,
        f"batch_size={arguments.batch_size}": arguments.batch_size,
        'class_weight="balanced"': isinstance(arguments.class_weight, str),
        "resume=True for a run on arrays": config.data_fingerprint,
    }
    for description, is_given in conflicts.items():
        if is_given:
            raise FastconvError(f"x is an iterable of batches, which does not support {description}; is y missing?")


def _split_and_record(
    samples: SampleSet, config: TrainConfig, encoder: DataEncoder, group: ProcessGroup
) -> tuple[SampleSet, SampleSet]:
    """The training and validation subsets. The latter has no sample that the model has trained on."""
    fraction = config.validation_split
    hashes = _hash_on_all_ranks(samples.x, group)
    label_checksum = _compute_label_checksum(samples)
    strata = samples.targets if samples.targets.ndim == 1 else None
    record = encoder.provenance.samples
    with group.share_errors():
        if config.is_from_first_release:
            train_indices, validation_indices = split_by_position(samples.size, strata, fraction, config.seed)
        else:
            is_trained = record.match_positions(label_checksum, hashes)
            if encoder.provenance.is_from_first_release and not len(record.trained):  # it may have used that split
                is_trained[split_by_position(samples.size, strata, fraction, config.seed)[0]] = True
            train_indices, validation_indices = split_validation(hashes, strata, fraction, record, is_trained)
    record = record.add_split(hashes[train_indices], hashes[validation_indices])
    record = record.add_positions(label_checksum, validation_indices, len(hashes))
    encoder.provenance = replace(encoder.provenance, samples=record)
    return samples._replace(indices=train_indices), samples._replace(indices=validation_indices)


def _record_training_set(samples: SampleSet, encoder: DataEncoder, group: ProcessGroup) -> None:
    """Repeated calls with the same labels hash x once. If x changes between them, probes record that."""
    label_checksum = _compute_label_checksum(samples)
    record = encoder.provenance.samples
    if label_checksum == encoder.provenance.label_checksum or len(samples.x) > MAX_HASH_COUNT:
        record = record.add_probes(samples.x)
    else:
        record = record.add_split(_hash_on_all_ranks(samples.x, group))
    encoder.provenance = replace(encoder.provenance, samples=record, label_checksum=label_checksum)


def _hash_on_all_ranks(x: Array, group: ProcessGroup) -> Hashes:
    shard = group.get_shard(len(x))
    return np.concatenate(group.all_gather(hash_samples(x[shard.start : shard.stop])))


def _compute_label_checksum(samples: SampleSet) -> int:
    return zlib.crc32(samples.targets.data, len(samples.targets))


def _compute_data_fingerprint(training: SampleSet, validation: SampleSet | None, group: ProcessGroup) -> str:
    splits = [training]
    if validation is not None and validation.indices is None:  # a subset of x is implied by training.indices
        splits.append(validation)
    arrays = [array for split in splits for array in (split.x, split.targets, split.weights, split.indices)]
    return compute_fingerprint(arrays, group)

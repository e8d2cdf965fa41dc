"""Readers that turn files into arrays of samples."""

from fastconv.data.dataset import Dataset, Split
from fastconv.data.inputs import read_inputs, stream_inputs
from fastconv.data.load import load_data
from fastconv.data.sample_format import SampleFormat
from fastconv.data.splitting.record import SampleRecord

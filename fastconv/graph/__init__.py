"""Layers, losses, shapes and parameters, in plain Python. Star imports export every layer class."""

from fastconv.graph.arithmetic import *
from fastconv.graph.custom import CustomLayer
from fastconv.graph.graph import MAX_NODES, Graph
from fastconv.graph.indexing import *
from fastconv.graph.inputs import Augmentation, Preprocessing
from fastconv.graph.layer import LAYERS, Input, Layer, Node, SpatialLocality, WeightLayout
from fastconv.graph.losses import LOSSES, CustomLoss, Loss
from fastconv.graph.normalization import *
from fastconv.graph.parameter import Parameter, Shape
from fastconv.graph.pointwise import *
from fastconv.graph.pooling import *
from fastconv.graph.resampling import *
from fastconv.graph.structural import *
from fastconv.graph.transposed import *
from fastconv.graph.weighted import *

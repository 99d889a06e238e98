"""The ONNX back end, and the runtimes that it can use: each is a function from named arrays to named arrays."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np
import onnx
import torch

from detkit.config.model import InputConfig
from detkit.data.images.scaling import resized_size
from detkit.data.transforms.geometry import resize
from detkit.errors import RunError
from detkit.inference.backend import Found, ImageDetector, batched, unlabelled
from detkit.inference.predictions import prediction_of
from detkit.models.crowds import NO_GROWTH, Growth
from detkit.onnx.file import CUT_SCORES, THRESHOLD, ExportedModel
from detkit.onnx.shape import is_tolerable
from detkit.structures.batch import Detections
from detkit.structures.instances import Sample
from detkit.structures.masks import Size

log = logging.getLogger(__name__)
Arrays = dict[str, np.ndarray]
CPU = torch.device("cpu")
LONGEST_CAUSE = 600  # characters; a runtime may describe a whole node


class Runtime(ABC):
    """A graph that is ready to run. Making one and calling it raise a RunError if the runtime fails.

    Threads may share one.
    """

    NAME: ClassVar[str]  # as its makers write it. In lower case, it is its module and its package

    def __init__(self, model: onnx.ModelProto, device: torch.device = CPU) -> None:
        if not self.is_installed():
            raise RunError(f"{self.NAME} is not installed", "inference.runtime", f"pip install {self.NAME.lower()}")
        self._model = model
        self._device = device
        self._output_names = [output.name for output in model.graph.output]
        self._lock = threading.Lock()
        with self._explained("load"):
            self._load()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model, self._device)  # what it has loaded cannot be pickled

    def __call__(self, inputs: Arrays) -> Arrays:
        with self._lock, self._explained("run"):
            return dict(zip(self._output_names, self._run(inputs), strict=True))

    @classmethod
    def is_installed(cls) -> bool:
        return find_spec(cls.NAME.lower()) is not None

    @abstractmethod
    def _load(self) -> None:
        """Get the graph ready to run."""

    @abstractmethod
    def _run(self, inputs: Arrays) -> list[np.ndarray]:
        """The outputs, in the graph's order. No later run may write to them."""

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except RunError:
            raise
        except Exception as error:  # the runtimes' errors have no common base
            cause = " ".join(str(error).split())
            what = f"{self.NAME} cannot {verb} the model: {cause[:LONGEST_CAUSE]}"
            raise RunError(what, fix=f"upgrade {self.NAME.lower()}") from error


class OnnxRuntime(Runtime):
    """onnxruntime, on the CPU."""

    NAME = "onnxruntime"

    def _load(self) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # its errors are raised as well
        options.intra_op_num_threads = torch.get_num_threads()
        # Between runs, the cores are needed for decoding and drawing.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        content = self._model.SerializeToString()
        self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def _run(self, inputs: Arrays) -> list[np.ndarray]:
        return self._session.run(self._output_names, inputs)


class OpenVino(Runtime):
    """OpenVINO, on the CPU."""

    NAME = "OpenVINO"

    def _load(self) -> None:
        import openvino

        attributes = (attribute for node in self._model.graph.node for attribute in node.attribute)
        if any(attribute.name == "antialias" and attribute.i for attribute in attributes):
            what = "OpenVINO would find other objects: it ignores the antialiasing of this file's Resize"
            raise RunError(what, "inference.runtime", "export the weights again, or use onnxruntime")

        # On newer CPUs its default is bfloat16, which moves boxes and scores.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
        core = openvino.Core()
        self._compiled = core.compile_model(core.read_model(self._model.SerializeToString()), "CPU", settings)

    def _run(self, inputs: Arrays) -> list[np.ndarray]:
        results = self._compiled(inputs)
        return [results[name] for name in self._output_names]


class TensorRt(Runtime):
    """TensorRT 10 or newer, for a fixed file. It builds an engine, which can take minutes."""

    NAME = "TensorRT"

    def _load(self) -> None:
        import tensorrt

        # The engine needs the logger and the runtime for as long as it lives.
        self._logger = tensorrt.Logger(tensorrt.Logger.WARNING)
        tensorrt.init_libnvinfer_plugins(self._logger, "")  # RoiAlign is one of them
        with torch.cuda.device(self._device):
            self._stream = torch.cuda.Stream()
            self._runtime = tensorrt.Runtime(self._logger)
            self._engine = self._runtime.deserialize_cuda_engine(self._build(tensorrt))
            self._context = self._engine.create_execution_context()

        self._buffers = {}
        for index in range(self._engine.num_io_tensors):
            name = self._engine.get_tensor_name(index)
            dtype = tensorrt.nptype(self._engine.get_tensor_dtype(name))
            zeros = np.zeros(tuple(self._engine.get_tensor_shape(name)), dtype)
            self._buffers[name] = torch.from_numpy(zeros).to(self._device)
            self._context.set_tensor_address(name, self._buffers[name].data_ptr())

    def _build(self, tensorrt: Any) -> Any:
        builder = tensorrt.Builder(self._logger)
        # Or else it may choose float16 for the geometry, too.
        network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = tensorrt.OnnxParser(network, self._logger)
        if not parser.parse(self._model.SerializeToString()):
            raise RuntimeError("; ".join(str(parser.get_error(index)) for index in range(parser.num_errors)))

        plan = builder.build_serialized_network(network, builder.create_builder_config())
        if plan is None:
            raise RuntimeError("it built no engine; its log above says why")
        return plan

    def _run(self, inputs: Arrays) -> list[np.ndarray]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            for name, array in inputs.items():
                self._buffers[name].copy_(torch.from_numpy(array))
            if not self._context.execute_async_v3(self._stream.cuda_stream):
                raise RuntimeError("its log above says why")
            return [self._buffers[name].cpu().numpy() for name in self._output_names]


RUNTIMES = {runtime.NAME.lower(): runtime for runtime in (OnnxRuntime, OpenVino, TensorRt)}


class OnnxBackend(ImageDetector):
    """Runs `model` in `runtime`, on as many images at a time as its graph takes. They keep their order."""

    model: ExportedModel

    def __init__(
        self, model: ExportedModel, runtime: Runtime, growth: Growth = NO_GROWTH, checks_scale: bool = True
    ) -> None:
        self.model = model
        self.growth = growth
        self._runtime = runtime
        self._checks_scale = checks_scale  # until it has warned

    def __call__(self, samples: Iterable[Sample], threshold: float) -> Iterator[Found]:
        for batch in batched(enumerate(samples), self.model.images_per_run):
            inputs, sizes_in_outputs = graph_inputs(self.model, [sample.image for _, sample in batch], threshold)
            detections = self._as_detections(self._runtime(inputs))
            for row, (index, sample) in enumerate(batch):
                self._warn_of_another_scale(sample.size)
                yield Found(index, prediction_of(self.model, detections, row, sample.size, sizes_in_outputs[row]))

    def _warn_of_another_scale(self, size: Size) -> None:
        """A fixed file has one zoom, which cannot suit images of every shape."""
        shape, config = self.model.shape, self.model.config.input
        if not self._checks_scale or not shape or config.tiles:
            return
        factor = shape.magnification(size, config)
        if not is_tolerable(factor):
            what = f"this file shows an image of {size[0]} x {size[1]} at {factor:.2g} times the size of training"
            fix = "export a file for any size, or one with --input-size {} {}".format(*resized_size(size, config))
            log.warning("%s, which can cost much of the AP\n  fix: %s", what, fix)
            self._checks_scale = False

    def _as_detections(self, outputs: Arrays) -> Detections:
        tensors = {name: torch.from_numpy(array) for name, array in outputs.items()}
        cut_scores = tensors.pop(CUT_SCORES, None)
        counts = tensors.pop("counts", None)
        if counts is None:  # an any-size file's outputs are [N, ...], for one image
            counts = torch.tensor([len(tensors["scores"])])
            tensors = {name: rows[None] for name, rows in tensors.items()}

        slots, cap = tensors["scores"].shape[1], self.model.config.box_head.max_detections
        if cut_scores is not None and not self.growth.detections:
            counts = counts.clamp(max=cap)
        elif cut_scores is None and slots == cap:  # an older file, whose last slot scores 0 unless it is full
            cut_scores = tensors["scores"][:, -1]
        valid = torch.arange(slots) < counts[:, None]
        return Detections(labels=tensors.pop("labels").long(), valid=valid, cut_scores=cut_scores, **tensors)


def graph_inputs(model: ExportedModel, images: Sequence[np.ndarray], threshold: float) -> tuple[Arrays, list[Size]]:
    """The inputs for one run, and the size that each image has in the pixels of the outputs."""
    inputs = {THRESHOLD: np.array(threshold, np.float32)}
    config = model.config.input
    if model.shape:
        batch = model.shape.batch_of(images, config)
        return inputs | {"images": batch.images.numpy(), "sizes": batch.sizes.int().numpy()}, batch.sizes.tolist()

    (image,) = images
    if model.has_added_tiles:
        tile = resize(unlabelled(image), config)
        return inputs | {"image": _on_a_square(tile, config)}, [tile.size]
    return inputs | {"image": np.ascontiguousarray(image)}, [image.shape[:2]]


def _on_a_square(tile: Sample, config: InputConfig) -> np.ndarray:
    """The tile in the top left of a square of `short_side`, which the graph's own resizing leaves as it is.

    The rest has the mean colour, which normalising turns into zeros, like the padding of a batch.
    """
    mean = config.for_each_channel(config.mean)
    colour = np.round(mean[::-1] if config.channels == "bgr" else mean).clip(0, 255)
    square = np.full((config.short_side, config.short_side, config.bands), colour, np.uint8)
    height, width = tile.size
    square[:height, :width] = tile.image
    return square

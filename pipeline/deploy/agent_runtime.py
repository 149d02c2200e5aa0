"""Runs one agent of an exported Parley team. It requires only NumPy and onnxruntime."""

import hashlib
import json
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Packet = tuple[Hashable, bytes, int]
"""`(sender_id, payload, age_steps)`"""


class PayloadCodec:
    """Number i of a message is one of 2ᵇ levels in [−1, 1], with b = `bit_widths[i]`, or else a float32.

    For a few numbers, Python's integers are faster than NumPy's calls.
    """

    def __init__(self, bit_widths: Sequence[int]) -> None:
        self._size = (sum(bit_widths) + 7) // 8
        self._numbers: list[tuple[int, int, list[bytes]]] = []  # the shift, the highest level, and each level's float32
        shift = 8 * self._size
        for width in bit_widths:
            shift, max_level = shift - width, 2**width - 1
            values = np.arange(max_level + 1, dtype=np.float32) / (max_level / 2) - 1
            self._numbers.append((shift, max_level, [value.tobytes() for value in values]))

    def encode_message(self, message: np.ndarray) -> bytes:
        if not self._numbers:
            return message.astype("<f4").tobytes()
        bits = 0
        for value, (shift, max_level, _) in zip(message.tolist(), self._numbers, strict=True):
            bits |= round((value + 1) * max_level / 2) << shift
        return bits.to_bytes(self._size, "big")

    def decode_payload(self, payload: bytes) -> bytes:
        """Return the buffer of the message's float32 array."""
        if self._numbers:
            bits = int.from_bytes(payload, "big")
            return b"".join([values[bits >> shift & max_level] for shift, max_level, values in self._numbers])
        if not np.isfinite(message := np.frombuffer(payload, "<f4")).all():
            raise ValueError("the payload holds a float32 that is not finite")
        return message.astype(np.float32).tobytes()


class _BoundGraph:
    """An ONNX graph that reads and writes preallocated arrays, which saves their conversion at each step."""

    def __init__(self, path: Path, checksum: str) -> None:
        import onnxruntime  # type: ignore[import-untyped]  # `load_team` uses `PayloadCodec` without it

        if hashlib.sha256(content := path.read_bytes()).hexdigest() != checksum:
            raise ValueError(f"{path} is damaged: its checksum differs from the manifest's")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        self._binding, self._wrap_array = self._session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy
        self.inputs: dict[str, np.ndarray] = {}
        self.outputs = {output.name: np.zeros(output.shape, np.float32) for output in self._session.get_outputs()}
        for name, array in self.outputs.items():
            self._binding.bind_ortvalue_output(name, self._wrap_array(array))

    def bind_inputs(self, arrays: dict[str, np.ndarray]) -> None:
        self.inputs |= arrays
        for name, array in arrays.items():
            self._binding.bind_ortvalue_input(name, self._wrap_array(array))

    def run(self) -> dict[str, np.ndarray]:
        self._session.run_with_iobinding(self._binding)
        return self.outputs


class AgentRuntime:
    """At each step, call `create_packet` and then `select_action`.

    Invalid input raises `ValueError` and changes no state, so the call can be repeated.
    """

    def __init__(
        self, export_directory: Any, role: int | str | None = None, seed: int = 0, *, greedy: bool | None = None
    ) -> None:
        """`role` is an agent's name, with or without its number, or an index of the manifest's `roster.roles`.

        `greedy` takes the likeliest action instead of a sample. By default, it is as in the team's evaluation.
        """
        self.manifest = manifest = json.loads(Path(export_directory, "manifest.json").read_bytes())
        if manifest.get("version") != 2 or manifest["link"]["protocol"] != "broadcast":
            raise ValueError(f"{export_directory} is not a version 2 export of a broadcast team")
        self._think, self._act = (
            _BoundGraph(Path(export_directory, name), manifest["checksums"][name]) for name in manifest["graphs"]
        )
        index = _find_role([entry["agents"] for entry in manifest["roster"]["roles"]], role)
        self._role = manifest["roles"][index] | manifest["roster"]["roles"][index]
        self._defaults = {
            name: np.full(entry["shape"], self._role["defaults"].get(name, 0), entry["dtype"])
            for name, entry in manifest["graphs"]["think.onnx"]["inputs"].items()
        }
        self._think.bind_inputs({name: default.copy() for name, default in self._defaults.items()})
        self._memory = self._think.inputs["memory"]
        self._allocate_act_inputs(cache_capacity=1)
        self._own_fields = [name for name in manifest["fields"] if f"{name}.".startswith(f"{self._role['prefix']}.")]
        self._mask, self._branch_sizes = np.array([self._role["mask"]]), manifest["actions"]["branches"]
        self._branch_starts = np.cumsum([0, *self._branch_sizes])[:-1]
        self._codec, self._generator = PayloadCodec(manifest["link"]["bit_widths"]), np.random.default_rng(seed)
        self.payload_size = (manifest["link"]["message_bits"] + 7) // 8
        self.greedy = manifest["greedy"] if greedy is None else greedy
        self.reset_state()

    def reset_state(self) -> None:
        """Start a new episode: clear the memory and the message cache."""
        self._memory.fill(0)
        self._cache: dict[Any, tuple[bytes, int]] = {}
        self._pending: tuple[np.ndarray, bool] | None = None  # this step's mask, and whether the gate opened

    def create_packet(self, observation: Any, action_mask: Any = None) -> bytes | None:
        """Return `payload_size` bytes to broadcast, or None. `observation` may hold the `action_mask` too."""
        if action_mask is None and isinstance(observation, Mapping):
            action_mask = observation.get("action_mask")
        fields = dict(self._convert_fields(self._role["observation_space"], observation, self._role["prefix"]))
        mask = self._mask if action_mask is None else self._convert_mask(action_mask)
        for name in self._own_fields:
            self._think.inputs[name][...] = fields.get(name, self._defaults[name])
        outputs, gate = self._think.run(), self.manifest["initiator"]
        sent = gate["threshold"] is not None and outputs["gain"].item() > gate["threshold"]
        sent = sent and (not gate["sampled"] or self._generator.random() < outputs["probability"].item())
        self._pending = mask, sent
        return self._codec.encode_message(outputs["message"][0]) if sent else None

    def select_action(self, packets: Iterable[Packet]) -> Any:
        """Return an element of the agent's action space, given the packets that arrived since the last step."""
        if not self._pending:
            raise RuntimeError("each select_action() requires a preceding create_packet(observation)")
        self._cache = self._merge_packets(packets)
        self._write_cache()
        inputs, branch_count = self._act.inputs, len(self._branch_sizes)
        (inputs["mask"][...], inputs["sent"][0]), self._pending = self._pending, None
        if not self.greedy:
            self._generator.random(dtype=np.float32, out=inputs["noise"][0, :branch_count])
            self._generator.standard_normal(dtype=np.float32, out=inputs["noise"][0, branch_count:])
        outputs = self._act.run()
        self._memory[...] = outputs["new_memory"]
        (row,) = outputs["likeliest_action" if self.greedy else "action"].tolist()
        choices = (row[column] for column in self._role["action_columns"] if column < branch_count)
        numbers = (row[column] for column in self._role["action_columns"] if column >= branch_count)
        return _nest_action(self._role["action_space"], choices, numbers)

    def _allocate_act_inputs(self, cache_capacity: int) -> None:
        entries = self.manifest["graphs"]["act.onnx"]["inputs"]
        arrays = {
            name: np.zeros([cache_capacity if size is None else size for size in entry["shape"]], entry["dtype"])
            for name, entry in entries.items()
        }
        self._act.bind_inputs(arrays | {"thought": self._think.outputs["thought"], "memory": self._memory})

    def _merge_packets(self, packets: Iterable[Packet]) -> dict[Any, tuple[bytes, int]]:
        """Return the next step's cache: each sender's newest message and its age, up to `link.max_age`."""
        max_age = self.manifest["link"]["max_age"]
        cache = {sender: (message, age + 1) for sender, (message, age) in self._cache.items() if age < max_age}
        for packet in packets:
            try:
                sender, payload, age = packet
                if not isinstance(age, (int, np.integer)) or age < 0:
                    raise ValueError(f"age_steps must be an integer of at least 0; got {age!r}")
                if (size := memoryview(payload).nbytes) != self.payload_size:
                    raise ValueError(f"the payload must have {self.payload_size} bytes; got {size}")
                message = self._codec.decode_payload(payload)
                if (sender not in cache or age < cache[sender][1]) and age <= max_age:
                    cache[sender] = message, int(age)
            except (TypeError, ValueError) as error:
                raise ValueError(f"invalid (sender_id, payload, age_steps) {packet!r:.80}: {error}") from None
        try:
            return dict(sorted(cache.items()))  # an LSTM channel reads the senders in order
        except TypeError:  # the ids have no order
            return cache

    def _write_cache(self) -> None:
        """Copy the cache to the first rows of the graph's inputs, and mark the other rows as not valid."""
        if (count := len(self._cache)) > self._act.inputs["valid"].size:
            self._allocate_act_inputs(cache_capacity=count)
        inputs, messages = self._act.inputs, b"".join([message for message, _ in self._cache.values()])
        inputs["cached"].data.cast("B")[: len(messages)] = messages
        inputs["age"][0, :count] = [age for _, age in self._cache.values()]
        inputs["valid"].data.cast("B")[:] = bytes([True] * count).ljust(inputs["valid"].size, b"\0")

    def _convert_fields(self, space: dict[str, Any], value: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the graph's inputs for the part `name` of an observation."""
        if "spaces" not in space:
            yield name, self._convert_leaf(value, name)
            return
        parts = space["spaces"] if space["type"] == "dict" else dict(enumerate(space["spaces"]))
        try:
            if space["type"] == "one_of":
                parts, value = {"index": {}, value[0]: parts[value[0]]}, {"index": value[0], value[0]: value[1]}
            values = {key: value[key] for key in parts}
        except (LookupError, TypeError) as error:
            raise ValueError(f"{name} must be a {space['type']} of {list(parts)}: {error!r}") from None
        for key, part in parts.items():
            yield from self._convert_fields(part, values[key], f"{name}.{key}")

    def _convert_leaf(self, value: Any, name: str) -> np.ndarray:
        field, default = self.manifest["fields"][name], self._defaults[name]
        try:
            array = np.asarray(self._tokenize_text(value, default.size) if field["kind"] == "text" else value)
            if array.dtype.kind not in "biuf":
                raise ValueError(f"expected numbers; got {value!r:.100}")
            if array.squeeze().shape != default.squeeze().shape:
                raise ValueError(f"expected the shape {default.shape[1:]}; got {array.shape}")
            converted = array.astype(default.dtype)
            if (
                np.count_nonzero(np.isfinite(converted) if default.dtype.kind == "f" else converted == array)
                < array.size
            ):
                raise ValueError(f"expected finite {default.dtype} values")
            ids = converted.reshape(-1, len(field["first"])) - field["first"] if field["first"] else None
            if ids is not None and ((ids < 0) | (ids >= field["classes"])).any():
                raise ValueError(f"expected {field['classes']} ids that start at {field['first']}")
        except (OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"{name} does not fit its space: {error}") from None
        return converted.reshape(default.shape)

    def _tokenize_text(self, text: str, length: int) -> list[int]:
        text, vocabulary = unicodedata.normalize("NFC", text).lower(), self.manifest["vocabulary"]
        words = "".join(f" {char} " if unicodedata.category(char)[0] == "P" else char for char in text).split()
        ids = [vocabulary["words"].get(word, vocabulary["unknown"]) for word in words]
        return ids + [vocabulary["padding"]] * (length - len(ids))

    def _convert_mask(self, action_mask: Any) -> np.ndarray:
        mask, columns = self._mask.copy(), self._role["mask_columns"]
        if len(allowed := _flatten_mask(action_mask)) != len(columns):
            raise ValueError(f"action_mask must have {len(columns)} entries; got {len(allowed)}")
        mask[0, columns] = allowed
        if not np.logical_or.reduceat(mask[0, : sum(self._branch_sizes)], self._branch_starts).all():
            raise ValueError("action_mask allows no action")
        return mask


def _find_role(roles: list[list[str]], role: int | str | None) -> int:
    """`roles` lists the agents of each role."""
    prefixes = [agents[0].rstrip("0123456789").rstrip("_") for agents in roles]
    indices = [index for index, agents in enumerate(roles) if role == index or role in agents or len(roles) == 1]
    indices = indices or [
        i for i, prefix in enumerate(prefixes) if prefix == str(role).rstrip("0123456789").rstrip("_")
    ]
    if len(indices) != 1:
        raise ValueError(f"role must name one of the agents {roles}, or be an index of that list; got {role!r}")
    return indices[0]


def _flatten_mask(mask: Any) -> np.ndarray:
    parts = [mask[key] for key in sorted(mask)] if isinstance(mask, dict) else mask
    is_nested = isinstance(parts, tuple | list)
    return np.concatenate([_flatten_mask(part) for part in parts if part is not None]) if is_nested else np.ravel(mask)


def _nest_action(space: dict[str, Any], choices: Iterator[float], numbers: Iterator[float]) -> Any:
    if space["type"] == "discrete":
        return int(next(choices)) + space["start"]
    if space["type"] == "dict":
        return {key: _nest_action(part, choices, numbers) for key, part in sorted(space["spaces"].items())}
    if "spaces" in space:
        index = int(next(choices)) if space["type"] == "one_of" else None
        parts = tuple(_nest_action(part, choices, numbers) for part in space["spaces"])
        return parts if index is None else (index, parts[index])
    shape, dtype = space["shape"] if "shape" in space else np.shape(space["nvec"]), np.dtype(space.get("dtype", "int8"))
    values = np.fromiter(numbers if dtype.kind == "f" else choices, float, int(np.prod(shape)))
    first = np.ravel(space.get("start") or space.get("low", 0))
    return (values.clip(first, space["high"]) if dtype.kind == "f" else values + first).astype(dtype).reshape(shape)

"""A manifest accounts for every key of a checkpoint, from its files' headers.

Each key is part of a packed weight, a plain tensor, carried along unused, or foreign to the model.
Anything else, and any tensor that the model lacks, is an error before a weight is read.
"""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tokenyard.hf._dialects.dialect import FLOATS, OP, Dialect, Stored
from tokenyard.hf._files import Files
from tokenyard.hf._places import Place, Places
from tokenyard.hf._stacks import Piece, Stack, check_pieces

# Activations and the attention cache keep their precision, so their scales have no use.
_FOR_ACTIVATIONS = re.compile(
    r"(.*)[._](?:input|output|activation|qscale_act|[qkv])(?:_global)?(?:_scale|_zero_point|_amax)?"
)
# The manifest reads the tensors of these roles, as they say how to read the others.
_SMALL_ROLES = "shape", "groups", "global scale"
_LOOKS_PACKED = re.compile(
    r".*(\.qweight|\.weight_packed|\.weight_scale(_inv)?|_proj_(blocks|packed|scale_inv))"
)


def refuse_packed(files: Files) -> None:
    """transformers would take the codes of a checkpoint without a configuration for values."""
    for key, header in files.headers.items():
        is_narrow = header.dtype.itemsize == 1 and key.endswith(("_proj.weight", "_proj"))
        if is_narrow or _LOOKS_PACKED.fullmatch(key):
            raise ValueError(
                f"{OP}: {key} is packed, but the checkpoint has no quantization_config"
            )


class Manifest:
    def __init__(
        self, files: Files, places: Places, dialect: Dialect | None, any_size: bool
    ) -> None:
        """A dense checkpoint has no dialect. `any_size` lets plain tensors have any shape."""
        self.stacks: dict[str, Stack] = dict(places.stacks)
        """Those without pieces are left to transformers."""
        self.plain: list[str] = []
        self.unpacked: list[Piece] = []
        """These packed weights lie outside the experts."""
        self.carried: dict[str, Tensor] = {}
        self._files, self._places, self._dialect, self._any_size = files, places, dialect, any_size
        self._outlines: dict[Any, Piece] = {}
        self._filled: dict[tuple[str, int | None, int], str] = {}

        weights, unused = self._sort_keys()
        found: dict[str, dict[tuple[int | None, int], Piece]] = {}
        for stem, keys in weights.items():
            if (place := places.find(stem)) is None:
                self._check_foreign(keys.values())
            elif piece := self._account(stem, keys, place):
                found.setdefault(place.names[0], {})[place.expert, place.part] = piece
        for name, pieces in found.items():
            self.stacks[name] = self._stack(name, pieces)
        self._orient_stacks()
        self._carry(unused)
        if missing := places.missing({name for name, _, _ in self._filled}):
            more = f" and {len(missing) - 1} more" * (len(missing) > 1)
            raise ValueError(f"{OP}: the checkpoint lacks {missing[0]}{more}")

    def dense_modules(self, packed: Iterable[str]) -> list[str]:
        """Gives the modules with matrices, but for those of the `packed` stacks.

        Routers are among them, since they are Linears to vLLM. Each stands under its name in the
        model, for transformers, and in the files, for vLLM.
        """
        owners = {name.rpartition(".")[0] for name in packed}
        keys = [
            key
            for (name, _, _), stem in self._filled.items()
            if name.rpartition(".")[0] not in owners
            and name in self._places.state
            and self._places.state[name].dim() > 1
            for key in (name, stem)
        ]
        tied = [
            name for name in self._places.model.all_tied_weights_keys if name.endswith(".weight")
        ]
        return list(dict.fromkeys(key.rpartition(".")[0] for key in keys + tied))

    def _sort_keys(self) -> tuple[dict[str, dict[str, str]], list[str]]:
        """Gives each weight's keys by stem and role, and the keys that are part of none."""
        roles = self._dialect.endings().items() if self._dialect else ()
        endings = sorted(((e, r) for r, own in roles for e in own if e), key=lambda p: -len(p[0]))
        weights: dict[str, dict[str, str]] = {}
        unused = []
        for key in self._files.headers:
            ending, role = next((p for p in endings if key.endswith(p[0])), ("", "codes"))
            if self._places.find(key) is not None:
                ending, role = "", "codes"
            elif _FOR_ACTIVATIONS.fullmatch(key) or key.endswith(".bias"):
                unused.append(key)
                continue
            stem = key.removesuffix(ending) + ".weight" * ending.startswith(".")
            if (other := weights.setdefault(stem, {}).setdefault(role, key)) != key:
                raise ValueError(f"{OP}: both {other} and {key} are the {role} of {stem}")
        return weights, unused

    def _check_foreign(self, keys: Iterable[str]) -> None:
        for key in keys:
            if not self._places.is_foreign(key):
                raise ValueError(
                    f"{OP}: the checkpoint has {key}, for which the model has no place"
                )

    def _account(self, stem: str, keys: dict[str, str], place: Place) -> Piece | None:
        """Returns the piece if it is one of a stack that we put together."""
        for name in place.names:
            other = self._filled.setdefault((name, place.expert, place.part), stem)
            if other != stem and not place.is_converted:
                raise ValueError(f"{OP}: the checkpoint has {name} twice, as {other} and {stem}")
        name, is_stack = place.names[0], place.names[0] in self.stacks
        if keys != {"codes": stem}:
            piece = self._packed_piece(stem, keys)
            if is_stack and place.is_converted:
                raise ValueError(f"{OP}: {stem} is packed in an order that tokenyard lacks")
            if not is_stack:
                assert piece.outline is not None
                self._check_shape(stem, piece.outline.shape[len(piece.outline) == 1 :], place)
                self.unpacked.append(piece)
            return piece if is_stack else None
        header, wanted = self._files.headers[stem], self._places.state[name]
        if wanted.dtype in FLOATS and header.dtype not in FLOATS and not place.is_converted:
            raise ValueError(f"{OP}: {stem} has dtype {header.dtype}, but no scales")
        if place.expert is not None:
            if header not in self._outlines:
                like = {"codes": header.outline()}
                self._outlines[header] = Piece(stem, keys, like, None, like["codes"][None])
            return self._outlines[header]._replace(stem=stem, keys=keys)
        flipped = *header.shape[:1], *header.shape[:0:-1]
        is_flipped = is_stack and flipped == wanted.shape and self._places.has_rule_for(stem)
        self._check_shape(stem, flipped if is_flipped else header.shape, place)
        self.plain.append(stem)
        if is_stack and not place.is_converted:
            self.stacks[name] = self.stacks[name]._replace(pieces=[[Piece(stem, keys, {}, None)]])
        return None

    def _check_shape(self, stem: str, shape: tuple[int, ...], place: Place) -> None:
        wanted = self._places.state[place.names[0]].shape
        if shape != wanted and not place.is_converted and not self._any_size:
            raise ValueError(
                f"{OP}: {stem} holds {list(shape)} values, but the model has {list(wanted)}"
            )

    def _packed_piece(self, stem: str, keys: dict[str, str]) -> Piece:
        """The dialect reads each kind of piece once, on the meta device, to check it."""
        assert self._dialect is not None
        headers = {role: self._files.headers[key] for role, key in keys.items()}
        small = {role: self._files.tensor(keys[role]) for role in _SMALL_ROLES if role in keys}
        kind = tuple(headers.items())
        if kind not in self._outlines:
            like = {role: header.outline() for role, header in headers.items()}
            self._outlines[kind] = Piece(stem, keys, like, None)
        like = dict(self._outlines[kind].like)
        stored = Stored(stem, keys, like | small)
        scheme = self._dialect.scheme(stem.removesuffix(".weight"), stored)
        values = [
            small[r].numpy().tobytes()
            for r in ("shape", "groups")
            if r in small and not small[r].is_floating_point()
        ]
        if (known := (kind, scheme, *values)) not in self._outlines:
            outline = self._dialect.read(scheme, stored)
            for role in stored.unread:
                raise stored.fault(
                    role, f"is spare: a weight in {scheme.format} has no {role} here"
                )
            self._outlines[known] = Piece(stem, keys, like, scheme, outline)
        if "global scale" in small:
            like["global scale"] = small["global scale"]
        return self._outlines[known]._replace(stem=stem, keys=keys, like=like)

    def _stack(self, name: str, found: dict[tuple[int | None, int], Piece]) -> Stack:
        stack, some = self.stacks[name], next(iter(found.values())).stem
        if (name, None, 0) in self._filled:
            if found.keys() != {(None, 0)}:
                raise ValueError(f"{OP}: the checkpoint has {name} both whole and expert by expert")
            return stack._replace(pieces=[[found[None, 0]]])
        place = self._places.find(some)
        assert place is not None
        experts, parts = range(stack.shape[0]), range(place.parts)
        for (expert, _), piece in found.items():
            if expert not in experts:
                raise ValueError(
                    f"{OP}: the checkpoint has {piece.stem}, but {name} has {len(experts)} experts"
                )
        for expert, part in ((e, p) for e in experts for p in parts if (e, p) not in found):
            like = next((piece.stem for (_, p), piece in found.items() if p == part), None)
            stem = re.sub(r"(.*)\.\d+\.", rf"\1.{expert}.", like) if like else f"half of {name}"
            raise ValueError(f"{OP}: the checkpoint lacks {stem}")
        return stack._replace(
            pieces=[[found[e, p] for p in parts] for e in experts], is_by_expert=True
        )

    def _orient_stacks(self) -> None:
        """A square stack lies the same way round as its module's other one."""
        ours = {
            n: s for n, s in self.stacks.items() if s.pieces and s.pieces[0][0].outline is not None
        }
        flipped = {
            name.rpartition(".")[0]
            for name, (shape, _, pieces, is_by_expert, _) in ours.items()
            if not is_by_expert
            and shape[1] != shape[2]
            and getattr(pieces[0][0].outline, "shape", ())[1:] == shape[:0:-1]
        }
        for name, stack in ours.items():
            is_flipped = not stack.is_by_expert and name.rpartition(".")[0] in flipped
            self.stacks[name] = stack._replace(is_stored_transposed=is_flipped)
            check_pieces(name, self.stacks[name])

    def _carry(self, keys: list[str]) -> None:
        """Keeps the unused tensors that a saved model will still need. Some GPTQ files have a bias
        of zeros for every weight."""
        unpacked = {piece.stem.removesuffix(".weight") for piece in self.unpacked}
        for key in keys:
            if self._places.is_foreign(key):
                continue
            tensor = self._files.tensor(key)
            if key.endswith(".bias") and tensor.any():
                self._check_foreign([key])
            is_for_cache = re.search(r"\.[qkv]_(scale|zero_point)$", key)
            if is_for_cache or key.rpartition(".")[0] not in unpacked:
                self.carried[key] = tensor

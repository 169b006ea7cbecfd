"""Writes the source that builds a live module again: the code that its call can reach, and its attributes.

Constructors are not copied, since nobody knows what they were given. Whatever cannot be written is left out and noted.
"""

import ast
import dis
import functools
import inspect
import keyword
import sys
import textwrap
import types
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import nn

from kernelhub import sampling
from kernelhub.runtime.binding import own_randomness, weights_of

ALWAYS_KEPT = {"forward", "backward", "setup_context", "__call__", "__getitem__", "__iter__", "__len__"}
RESERVED = ("Model", "ModelNew", "WORKLOADS", "blank", "get_inputs", "get_init_inputs", "nn", "torch")
DECORATORS = ("staticmethod", "classmethod", "property", "torch.no_grad", "torch.autocast")
BOOKKEEPING = frozenset(vars(nn.Module()))
LARGEST_LITERAL = 4096
BLANK = '''def blank(kind):
    """A module whose constructor has not run."""
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    return module'''


class Transcript:
    def __init__(self, module: nn.Module, imports: Sequence[str], used: set[str]) -> None:
        self.importable = {"torch", "numpy", *sys.stdlib_module_names, *imports}
        self.imports_code = bool(imports)
        self.used, self.found = used, set(used)  # The names of attributes that the copied code mentions.
        self.imports = dict.fromkeys(["import torch", "from torch import nn"])
        self.definitions: list[str] = []
        self.names: dict[int, str] = {id(torch): "torch", id(nn): "nn"}
        self.taken, self.left_out = set(RESERVED), dict[str, None]()
        self.places: dict[int, str] = {id(module): "self"}
        self.open: set[int] = set()
        self.training = module.training
        self.base = self.spell(type(module))
        self.lines = list(self._contents(module, "self"))

    @classmethod
    def of(cls, module: nn.Module, imports: Sequence[str]) -> Self:
        """Each method that is copied may mention others."""
        used = set(ALWAYS_KEPT)
        while (transcript := cls(module, imports, used)).found != used:
            used = transcript.found
        return transcript

    def text(self, forward: str) -> str:
        constructor = "\n    ".join(["def __init__(self):", "nn.Module.__init__(self)", *self.lines])
        model = f"class Model({self.base}):\n" + textwrap.indent(f"{constructor}\n\n{forward}", "    ")
        helpers = [BLANK] * any("blank(" in line for line in self.lines)
        return "\n\n\n".join(["\n".join(self.imports), *self.definitions, *helpers, model])

    def _contents(self, module: nn.Module, place: str) -> Iterator[str]:
        for name, child in module._modules.items():
            is_item = name.isdigit() and isinstance(module, nn.Sequential | nn.ModuleList)
            yield from self._child(child, place, name, f"{place}[{name}]" if is_item else _attribute(place, name))
        for name, parameter in module._parameters.items():
            yield _assignment(place, name, self._weight(parameter, _attribute(place, name)))
        # What gets random values joins the state dict, so that loading one without it fails.
        tables = {name: x for name, x in vars(module).items() if _is_drawn(x) and not isinstance(x, nn.Parameter)}
        for name, value in (module._buffers | tables).items():
            options = ", persistent=False" * (name in module._non_persistent_buffers_set and not _is_drawn(value))
            yield f"{place}.register_buffer({name!r}, {self._weight(value, _attribute(place, name))}{options})"
        is_copied = any(not self._is_importable(kind) for kind in type(module).__mro__[:-2])
        for name, value in vars(module).items():
            if name not in BOOKKEEPING and name not in tables:
                try:
                    yield _assignment(place, name, self.spell(value))
                except sampling.Unsupported as error:
                    if name in self.used or not is_copied:
                        self.left_out[f"{place}.{name}: {error}"] = None
        if module._forward_hooks or (module._forward_pre_hooks and place != "self"):
            self.left_out[f"the hooks of {place}"] = None

    def _child(self, child: nn.Module | None, parent: str, name: str, place: str) -> Iterator[str]:
        def added(text: str) -> str:
            return _assignment(parent, name, text, "{}.add_module({!r}, {})")

        if child is None or id(child) in self.places:
            yield added(self.places.get(id(child), "None"))
            return
        self.places[id(child)] = place
        if child.training != self.training:
            self.left_out[f"the mode of {place}: a task is all in train mode, or all in eval mode"] = None
        if call := _constructor(child):
            yield added(call)
            for path, weight in weights_of(child).items():
                if self.places.setdefault(id(weight), f"{place}.{path}") != f"{place}.{path}":
                    yield f"{place}.{path} = {self.places[id(weight)]}"
                elif isinstance(weight, nn.Parameter) and not weight.requires_grad:
                    yield f"{place}.{path}.requires_grad_(False)"
        else:
            yield added(f"blank({self.spell(type(child))})")
            yield from self._contents(child, place)

    def _weight(self, tensor: torch.Tensor | None, place: str) -> str:
        if tensor is None or self.places.setdefault(id(tensor), place) != place:
            return self.places.get(id(tensor), "None")
        if not isinstance(tensor, nn.Parameter):
            return self.spell(tensor)
        return f"nn.Parameter({_drawn(tensor)}{', requires_grad=False' * (not tensor.requires_grad)})"

    def spell(self, value: Any) -> str:
        """An expression for the value. Raises Unsupported."""
        if type(value) in sampling.PLAIN:
            return sampling.literal(value)
        if isinstance(value, torch.Tensor):
            if isinstance(value, nn.Parameter):
                return self.places.get(id(value)) or _drawn(value)
            if _is_drawn(value):
                return _drawn(value)
            return f"torch.tensor({self.spell(value.tolist())}, dtype={value.dtype})"
        if isinstance(value, types.ModuleType | type) or inspect.isfunction(value) or inspect.isbuiltin(value):
            return self._named(value)
        if isinstance(value, nn.Module) and id(value) in self.places:
            return self.places[id(value)]
        if id(value) in self.open:
            raise sampling.Unsupported("it contains itself")
        self.open.add(id(value))
        try:
            return self._compound(value)
        finally:
            self.open.remove(id(value))

    def _compound(self, value: Any) -> str:
        if type(value) in (list, tuple, set, torch.Size):
            items = ", ".join(map(self.spell, value))
            if isinstance(value, tuple):
                return f"({items}{',' * (len(value) == 1)})"
            return f"[{items}]" if isinstance(value, list) else f"set([{items}])"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.spell(key)}: {self.spell(item)}' for key, item in value.items())}}}"
        if isinstance(value, functools.partial):
            arguments = f"{self.spell(value.func)}, *{self.spell(value.args)}, **{self.spell(value.keywords)}"
            return f"{self._named(functools)}.partial({arguments})"
        if inspect.ismethod(value) and id(value.__self__) in self.places:
            self.found.add(value.__name__)
            return f"{self.places[id(value.__self__)]}.{value.__name__}"
        if callable(value) or not hasattr(value, "__dict__"):
            raise sampling.Unsupported(f"a {type(value).__name__} cannot be written as source")
        fields = []  # Such as a configuration: what the code may read of it.
        wanted = self.used & set(dir(value))
        if self.imports_code:  # Nobody has read what that mentions.
            properties = inspect.getmembers(type(value), lambda member: isinstance(member, property))
            wanted |= {*vars(value), *dict(properties)}
        for name in sorted(name for name in wanted if _is_plain_name(name) and not name.startswith("__")):
            try:
                fields.append(f"{name}={self.spell(getattr(value, name))}")
            except (sampling.Unsupported, AttributeError):
                advice = f'Try imports=["{type(value).__module__.partition(".")[0]}"]'
                self.left_out[f"{type(value).__name__}.{name}. {advice}"] = None
        return f"{self._named(types)}.SimpleNamespace({', '.join(fields)})"

    def _is_importable(self, value: Any) -> bool:
        home = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None) or "torch"
        return home.partition(".")[0] in self.importable

    def _named(self, value: Any, wanted: str = "") -> str:
        if id(value) in self.names:
            return self.names[id(value)]
        if isinstance(value, types.ModuleType):
            if not self._is_importable(value):
                raise sampling.Unsupported(f"it is the module {value.__name__}. Name its package in `imports`")
            name = self._reserve(value, wanted or value.__name__.rpartition(".")[2])
            self.imports[f"import {value.__name__}" + f" as {name}" * (name != value.__name__)] = None
            return name
        if self._is_importable(value):
            for home in (nn, nn.functional, torch, sys.modules.get(value.__module__)):
                if home and getattr(home, short := value.__name__, None) is value:
                    return f"{self._named(home)}.{short}"
            raise sampling.Unsupported(f"{value.__qualname__} cannot be imported")
        node = None if isinstance(value, type) else _parsed(value)
        name = self._reserve(value, value.__name__.strip("<>").replace("lambda", "function"))
        self.definitions.append(self._function(value, node, name) if node else self._class(value, name))
        return name

    def _reserve(self, value: Any, name: str) -> str:
        while name in self.taken or keyword.iskeyword(name):
            name += "_"
        self.taken.add(name)
        self.names[id(value)] = name
        return name

    def _class(self, kind: Any, name: str) -> str:
        if hasattr(kind, "_fields") and tuple in kind.__mro__:
            return f"{name} = {self._named(sys.modules['collections'])}.namedtuple({name!r}, {kind._fields})"
        bases, members = (
            [self.spell(base) for base in kind.__bases__ if base.__module__ not in ("builtins", "typing")],
            [],
        )
        used = self.used if issubclass(kind, nn.Module) else {*self.used, "__init__"}
        for attribute, member in ((key, member) for key, member in vars(kind).items() if key in used):
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            try:
                if inspect.isfunction(function):
                    members.append(self._function(function, _parsed(function), attribute))
                elif not attribute.startswith("__"):
                    members.append(f"{attribute} = {self.spell(member)}")
            except sampling.Unsupported as error:
                self.left_out[f"{kind.__name__}.{attribute}: {error}"] = None
        return f"class {name}({', '.join(bases)}):\n" + textwrap.indent("\n\n".join(members) or "pass", "    ")

    def _function(self, function: Any, node: ast.FunctionDef | ast.Lambda, name: str) -> str:
        function = inspect.unwrap(function)
        scope = dict(function.__globals__)
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                scope[variable] = cell.cell_contents
        for decorator in map(ast.unparse, getattr(node, "decorator_list", ())):
            if not decorator.startswith(DECORATORS):
                self.left_out[f"@{decorator} on {function.__qualname__}"] = None
        node = Plainer().visit(node)
        wanted = _globals(compile(ast.unparse(node), "<function>", "exec")) & scope.keys()
        renamed = {old: self._global(old, scope[old], function) for old in sorted(wanted)}
        for child in ast.walk(node):
            if isinstance(child, ast.Name):
                child.id = renamed.get(child.id, child.id)
            elif isinstance(child, ast.arg):
                child.arg = renamed.get(child.arg, child.arg)
            elif isinstance(child, ast.Attribute):
                self.found.add(child.attr)
            elif isinstance(child, ast.Constant) and isinstance(child.value, str) and child.value.isidentifier():
                self.found.add(child.value)  # It may be for getattr.
        if isinstance(node, ast.Lambda):
            return f"{name} = {ast.unparse(node)}"
        node.name = name
        return ast.unparse(node)

    def _global(self, name: str, value: Any, user: Any) -> str:
        """The name in our file of something that a function refers to."""
        try:
            if id(value) in self.names or isinstance(value, types.ModuleType | type) or inspect.isfunction(value):
                return self._named(value, name)
            home = sys.modules.get(type(value).__module__)
            if home and self._is_importable(home) and vars(home).get(name, home) is value:
                return f"{self._named(home)}.{name}"
            text = self.spell(value)
        except sampling.Unsupported as error:
            self.left_out[f"`{name}` in {user.__qualname__}: {error}"] = None
            return name
        self.definitions.append(f"{self._reserve(value, name)} = {text}")
        return self.names[id(value)]


class Plainer(ast.NodeTransformer):
    """Drops annotations, docstrings and most decorators, which would bring in much that a call does not need."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = [item for item in node.decorator_list if ast.unparse(item).startswith(DECORATORS)]
        node.body, node.returns = node.body[bool(ast.get_docstring(node)) :] or [ast.Pass()], None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return ast.copy_location(ast.Assign([node.target], node.value) if node.value else ast.Pass(), node)


def _parsed(function: Any) -> ast.FunctionDef | ast.Lambda:
    try:
        code = inspect.unwrap(function).__code__
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, AttributeError, SyntaxError) as error:
        raise sampling.Unsupported(f"the source of {function.__qualname__} cannot be found") from error
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(item.lineno for item in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]
    if len(found) != 1:
        raise sampling.Unsupported(f"the source of {function.__qualname__} cannot be told from its neighbours'")
    return found[0]


def _globals(code: types.CodeType) -> set[str]:
    own = {item.argval for item in dis.get_instructions(code) if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return own.union(*(_globals(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _constructor(module: nn.Module) -> str:
    """The call that one of PyTorch's own layers prints, if that does build the same layer."""

    def traits(layer: nn.Module) -> object:
        plain = {k: v for k, v in vars(layer).items() if k != "training" and not k.startswith("_")}
        hooks = len(layer._forward_hooks) + len(layer._forward_pre_hooks)
        return repr(plain), hooks, {path: (weight.shape, weight.dtype) for path, weight in weights_of(layer).items()}

    dtypes = {weight.dtype for weight in weights_of(module).values() if weight.is_floating_point()}
    if module._modules or getattr(nn, type(module).__name__, None) is not type(module) or len(dtypes) > 1:
        return ""
    call = f"nn.{module!r}" + "".join(f".to({dtype})" for dtype in dtypes - {torch.float32})
    with suppress(SyntaxError, TypeError, ValueError, NameError), own_randomness(), torch.device("meta"):
        return call if traits(eval(call, {"nn": nn, "torch": torch})) == traits(module) else ""
    return ""


def _is_drawn(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.numel() > LARGEST_LITERAL or value.is_meta or value.is_complex())


def _drawn(tensor: torch.Tensor) -> str:
    return sampling.drawn(tensor, [*map(str, tensor.shape)])


def _is_plain_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


def _attribute(place: str, name: str) -> str:
    return f"{place}.{name}" if _is_plain_name(name) else f"getattr({place}, {name!r})"


def _assignment(place: str, name: str, text: str, otherwise: str = "setattr({}, {!r}, {})") -> str:
    return f"{place}.{name} = {text}" if _is_plain_name(name) else otherwise.format(place, name, text)

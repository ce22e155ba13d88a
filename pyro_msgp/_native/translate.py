"""A small subset of Python, as LLVM's intermediate language.

A function is annotated with ``int``, ``float``, ``Ints`` or ``Floats``; the last two are pointers, which ``p[k:]``
advances. It may assign, loop, branch and call others of its kind. Unlike in Python, a variable keeps its first
type, both sides of ``and``, ``or`` and ``x if c else y`` are evaluated, integers are 64 bits that wrap, and
a float's ``+=`` may be done in any order.
"""

import ast
import inspect
import itertools
import struct
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np

Ints: TypeAlias = np.ndarray
Floats: TypeAlias = np.ndarray

_TYPES = {"int": "i64", "float": "double", "bool": "i1", "Ints": "i64*", "Floats": "double*", "None": "void"}
_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_BITWISE = {ast.BitAnd: "and", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "lshr"}
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_CASTS = {
    ("i64", "double"): "sitofp i64 {} to double",
    ("i1", "double"): "uitofp i1 {} to double",
    ("i1", "i64"): "zext i1 {} to i64",
    ("i64", "i1"): "icmp ne i64 {}, 0",
    ("double", "i1"): "fcmp une double {}, 0.0",
}

source_of = cache(inspect.getsource)


class Foreign(NamedTuple):
    """A C function from doubles to a double: a symbol of the process, an LLVM intrinsic, or an address."""

    target: str | int

    def __call__(self, *arguments: float) -> float:
        _only_native()


def call(address: int, *pointers: np.ndarray) -> None:
    """Call the C function at this address."""
    _only_native()


def bits(x: float) -> int:
    _only_native()


def from_bits(n: int) -> float:
    _only_native()


def _only_native() -> NoReturn:
    raise TypeError("This runs only once it has been translated.")


class _Value(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{'ptr' if '*' in self.type else self.type} {self.name}"


def translate(sources: Mapping[str, str], scope: Mapping[str, object]) -> str:
    """A module with these functions and all that they call. Their global names are looked up in ``scope``."""
    parts: dict[str, str] = {}
    for name, source in sources.items():
        _Function(name, source, scope, parts).write("")
    return "\n".join(parts.values())


class _Function:
    def __init__(self, name: str, source: str, scope: Mapping[str, object], parts: dict[str, str]) -> None:
        (tree,) = ast.parse(source).body
        assert isinstance(tree, ast.FunctionDef)
        self.name, self.tree, self.scope, self.parts = name, tree, scope, parts
        self.returns = _TYPES[ast.unparse(tree.returns or tree)]
        self.arguments = [_Value(_TYPES[ast.unparse(a.annotation or tree)], f"%{a.arg}") for a in tree.args.args]
        self.variables: dict[str, str] = {}
        self.lines: list[str] = []
        self.numbers = itertools.count()

    def write(self, linkage: str) -> None:
        self.parts[self.name] = ""  # It may call itself.
        for argument in self.arguments:
            self.assign(ast.Name(argument.name[1:]), argument)
        self.block(self.tree.body)
        slots = [f"%{name}.slot = alloca i64" for name in self.variables]
        # Inlining a formula lets its loop be vectorized. Inlining a loop would only slow the compiler.
        inline = "noinline" if any("*" in argument.type for argument in self.arguments) else "alwaysinline"
        result = _Value(self.returns, f"@{self.name}")
        head = f"define {linkage} {result}({', '.join(map(str, self.arguments))}) {inline} {{"
        end = "ret void" if self.returns == "void" else "unreachable"
        self.parts[self.name] = "\n".join([head, *slots, *self.lines, end, "}"])

    def block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    for target, value in zip(targets, [self.value(each) for each in values], strict=True):
                        self.assign(target, value)
                case ast.Assign([target], expression):
                    self.assign(target, self.value(expression))
                case ast.AugAssign(ast.Name(name) as target, ast.Add(), term) if self.variables[name] == "double":
                    total, value = self.alike(target, term, "double")
                    self.assign(target, self.emit("double", f"fadd reassoc contract {total}, {value.name}"))
                case ast.AugAssign(target, operator, expression):
                    self.assign(target, self.value(ast.BinOp(target, operator, expression)))
                case ast.If(test, body, otherwise):
                    self.branch(test, body, otherwise)
                case ast.While(test, body):
                    self.loop(test, body)
                case ast.For(index, ast.Call(ast.Name("range"), [stop]), body):
                    end = ast.Name(f"end.{next(self.numbers)}")
                    self.assign(end, self.value(stop))
                    self.assign(index, _Value("i64", "0"))
                    step = ast.AugAssign(index, ast.Add(), ast.Constant(1))  # type: ignore[arg-type]
                    self.loop(ast.Compare(index, [ast.Lt()], [end]), [*body, step])
                case ast.Return(result):
                    given = self.cast(self.value(result), self.returns) if result else "void"
                    self.lines += [f"ret {given}", f"after.{next(self.numbers)}:"]
                case ast.Expr(expression):
                    if not isinstance(expression, ast.Constant):
                        self.value(expression)
                case _:
                    raise SyntaxError(f"Cannot translate {ast.unparse(statement)}")

    def branch(self, test: ast.expr, body: list[ast.stmt], otherwise: list[ast.stmt], then: str = "") -> None:
        k, condition = next(self.numbers), self.cast(self.value(test), "i1")
        self.lines += [f"br {condition}, label %yes.{k}, label %no.{k}", f"yes.{k}:"]
        self.block(body)
        self.lines += [f"br label %{then or f'done.{k}'}", f"no.{k}:"]
        self.block(otherwise)
        self.lines += [f"br label %done.{k}", f"done.{k}:"]

    def loop(self, test: ast.expr, body: list[ast.stmt]) -> None:
        top = f"loop.{next(self.numbers)}"
        self.lines += [f"br label %{top}", f"{top}:"]
        self.branch(test, body, [], then=top)

    def assign(self, target: ast.expr, value: _Value) -> None:
        if isinstance(target, ast.Name):
            self.variables.setdefault(target.id, value.type)
        place = self.place(target)
        self.lines.append(f"store {self.cast(value, place.type[:-1])}, {place}")

    def place(self, node: ast.expr) -> _Value:
        if isinstance(node, ast.Name):
            return _Value(self.variables[node.id] + "*", f"%{node.id}.slot")
        assert isinstance(node, ast.Subscript)
        base = self.value(node.value)
        index = self.value(getattr(node.slice, "lower", node.slice))
        return self.emit(base.type, f"getelementptr inbounds i64, {base}, {index}")

    def value(self, node: ast.expr) -> _Value:
        match node:
            case ast.Constant(number):
                return _constant(number)
            case ast.Name(name) if name not in self.variables:
                return _constant(self.scope[name])
            case ast.Subscript(slice=ast.Slice()):
                return self.place(node)
            case ast.Name() | ast.Subscript():
                place = self.place(node)
                return self.emit(place.type[:-1], f"load {_Value(place.type[:-1], '')}, {place}")
            case ast.UnaryOp(ast.USub(), operand):
                return self.value(ast.BinOp(ast.Constant(-1), ast.Mult(), operand))
            case ast.UnaryOp(ast.Not(), operand):
                return self.emit("i1", f"xor {self.cast(self.value(operand), 'i1')}, true")
            case ast.BinOp(left, operator, right):
                a, b = self.alike(left, right, "double" if isinstance(operator, ast.Div) else "i64")
                word = (_ARITHMETIC | _BITWISE)[type(operator)]
                return self.emit(a.type, f"{f'f{word} contract' if a.type == 'double' else word} {a}, {b.name}")
            case ast.BoolOp(joint, [first, *rest]):
                a = self.cast(self.value(first), "i1")
                b = self.cast(self.value(ast.BoolOp(joint, rest) if rest[1:] else rest[0]), "i1")
                return self.emit("i1", f"{type(joint).__name__.lower()} {a}, {b.name}")
            case ast.Compare(left, [relation], [right]):
                (a, b), word = self.alike(left, right, "i64"), _COMPARISONS[type(relation)]
                if a.type == "double":
                    return self.emit("i1", f"fcmp {'u' if word == 'ne' else 'o'}{word} {a}, {b.name}")
                return self.emit("i1", f"icmp {'' if word in ('eq', 'ne') else 's'}{word} {a}, {b.name}")
            case ast.IfExp(test, left, right):
                a, b = self.alike(left, right, "i64")
                return self.emit(a.type, f"select {self.cast(self.value(test), 'i1')}, {a}, {b}")
            case ast.Call(ast.Name(name), arguments):
                return self.call(
                    int if name == "int" else self.scope[name], [self.value(argument) for argument in arguments]
                )
        raise SyntaxError(f"Cannot translate {ast.unparse(node)}")

    def call(self, callee: object, given: list[_Value]) -> _Value:
        if callee in (bits, from_bits):
            kind = "i64" if callee is bits else "double"
            return self.emit(kind, f"bitcast {given[0]} to {kind}")
        if callee is int:
            return self.emit("i64", f"fptosi {given[0]} to i64")
        if callee is call:
            target, returns, given = self.emit("i64*", f"inttoptr {given[0]} to ptr").name, "void", given[1:]
        elif isinstance(callee, Foreign):
            target, returns, given = f"@{callee.target}", "double", [self.cast(each, "double") for each in given]
            if isinstance(callee.target, int):
                # Cython's functions end with a flag, which they ignore.
                target, given = f"inttoptr (i64 {callee.target} to ptr)", [*given, _Value("i32", "0")]
            else:
                self.parts[target] = f"declare double {target}({', '.join(['double'] * len(given))})"
        else:
            assert inspect.isfunction(callee)
            other = _Function(f"py.{callee.__name__}", source_of(callee), callee.__globals__, self.parts)
            if other.name not in self.parts:
                other.write("internal")
            given = [self.cast(each, wanted.type) for each, wanted in zip(given, other.arguments, strict=True)]
            target, returns = f"@{other.name}", other.returns
        return self.emit(returns, f"call {_Value(returns, '')}{target}({', '.join(map(str, given))})")

    def alike(self, left: ast.expr, right: ast.expr, least: str) -> tuple[_Value, _Value]:
        a, b = self.value(left), self.value(right)
        kind = a.type if "*" in a.type else "double" if "double" in (a.type, b.type) else least
        return self.cast(a, kind), self.cast(b, kind)

    def cast(self, value: _Value, kind: str) -> _Value:
        return value if value.type == kind else self.emit(kind, _CASTS[value.type, kind].format(value.name))

    def emit(self, kind: str, instruction: str) -> _Value:
        value = _Value(kind, f"%v.{next(self.numbers)}")
        self.lines.append(instruction if kind == "void" else f"{value.name} = {instruction}")
        return value


def _constant(number: object) -> _Value:
    if isinstance(number, int):
        return _Value("i1" if isinstance(number, bool) else "i64", str(number).lower())
    return _Value("double", "0x" + struct.pack(">d", number).hex())

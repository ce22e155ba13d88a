"""A small subset of Python, as LLVM's intermediate language. What lies outside it is a ``SyntaxError``.

A function's arguments and result are annotated with the types of ``language.py``. It may have assignments, ``if``,
``while``, ``for`` over a ``range``, ``break``, ``continue``, ``return``, and calls of others of its kind and of
``abs``, ``min``, ``max``, ``int`` and ``float``. A variable keeps its first type, and the only slice is ``x[k:]``.

The result is Python's, with four exceptions. Integers have 64 bits. A float's ``+=`` may be done in any order, and
fused with a product. Dividing a float by zero gives inf or NaN. And indices are not checked, nor may they be
negative.
"""

import ast
import builtins
import inspect
import itertools
import struct
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, NoReturn, get_args, get_origin

from .language import Exported, Floats, Foreign, Ints, Matrix, Record, bits, call, from_bits, single, wrapped

_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}
_BITWISE = {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "ashr"}
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_NUMBERS = bool, int, float
_LLVM = {bool: "i1", int: "i64", float: "double", None: "void"}
_WIDENINGS = {
    (int, float): "sitofp {} to double",
    (bool, float): "uitofp {} to double",
    (bool, int): "zext {} to i64",
}
# Telling LLVM that floats, integers and pointers never share memory lets it keep a record's fields in registers.
_ACCESS = {"double": "!2", "i64": "!4", "ptr": "!6"}
_ALIASING = ['!0 = !{!"memory"}'] + [
    f'!{2 * k + 1} = !{{!"{name}", !0, i64 0}}\n!{2 * k + 2} = !{{!{2 * k + 1}, !{2 * k + 1}, i64 0}}'
    for k, name in enumerate(_ACCESS)
]

source_of = cache(inspect.getsource)


class _Value(NamedTuple):
    kind: Any
    name: str

    def __str__(self) -> str:
        return f"{_llvm(self.kind)} {self.name}"


class _Loop(NamedTuple):
    again: str
    done: str


def translate(sources: Mapping[str, str], scope: Mapping[str, object]) -> str:
    """A module with these functions and all that they call. Their global names are looked up in ``scope``."""
    parts: dict[str, str] = {}
    for name, source in sources.items():
        _Function(name, source, scope, parts).write("")
    return "\n".join([*parts.values(), *_ALIASING])


class _Function:
    def __init__(self, name: str, source: str, scope: Mapping[str, object], parts: dict[str, str]) -> None:
        (tree,) = ast.parse(source).body
        assert isinstance(tree, ast.FunctionDef)
        self.name, self.tree, self.scope, self.parts = f'@"{name}"', tree, scope, parts
        plain = ast.arguments([], tree.args.args, None, [], [], None, [])
        if ast.dump(tree.args) != ast.dump(plain):
            self.refuse(tree.args, "only plain arguments are supported")
        self.returns = self.annotated(tree.returns)
        self.arguments = [_Value(self.annotated(each.annotation), f"%{each.arg}") for each in tree.args.args]
        stored = (
            node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        )
        self.locals = {node.id for node in stored} | {each.arg for each in tree.args.args}
        self.variables: dict[str, Any] = {}
        self.assigned: set[str] | None = set()
        """The variables that have a value on every path to here; None where no path leads."""
        self.loops: list[_Loop] = []
        self.lines: list[str] = []
        self.numbers = itertools.count()

    def refuse(self, node: ast.AST, reason: str = "it is outside the subset") -> NoReturn:
        raise SyntaxError(f"Cannot translate `{ast.unparse(node).splitlines()[0]}` in {self.tree.name}: {reason}.")

    def annotated(self, node: ast.expr | None) -> Any:
        if node is None:
            self.refuse(self.tree, "an annotation is missing")
        return eval(ast.unparse(node), {"Ints": Ints, "Floats": Floats}, self.scope)

    def write(self, linkage: str) -> None:
        self.parts[self.name] = ""  # It may call itself.
        for argument in self.arguments:
            self.assign(ast.Name(argument.name[1:]), argument)
        self.block(self.tree.body)
        if self.returns is not None and self.assigned is not None:
            self.refuse(self.tree, "it can end without a result")
        slots = [f"%{name}.slot = alloca {_llvm(kind)}" for name, kind in self.variables.items()]
        # Inlining a formula lets its loop be vectorized. Inlining a loop would only slow the compiler.
        inline = "alwaysinline" if self.is_formula else "noinline"
        head = (
            f"define {linkage} {_Value(self.returns, self.name)}({', '.join(map(str, self.arguments))}) {inline}"
        )
        end = "ret void" if self.returns is None else "unreachable"
        self.parts[self.name] = "\n".join([head + " {", *slots, *self.lines, end, "}"])

    @property
    def is_formula(self) -> bool:
        return all(argument.kind in _NUMBERS for argument in self.arguments)

    # Statements

    def block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                    for target, value in zip(targets, [self.value(each) for each in values], strict=True):
                        self.assign(target, value)
                case ast.Assign([target], expression):
                    self.assign(target, self.value(expression))
                case ast.AugAssign(target, operator, expression):
                    self.update(statement, target, operator, expression)
                case ast.If(test, body, otherwise):
                    self.branch(self.truth(test), lambda: self.block(body), lambda: self.block(otherwise))
                case ast.While(test, body, []):
                    self.loop(lambda: self.truth(test), lambda: self.block(body))
                case ast.For(ast.Name() as index, ast.Call(ast.Name("range"), limits, []), body, []):
                    self.count(statement, index, limits, body)
                case ast.Break():
                    self.leave(f"br label %{self.loops[-1].done}")
                case ast.Continue():
                    self.leave(f"br label %{self.loops[-1].again}")
                case ast.Return(None) if self.returns is None:
                    self.leave("ret void")
                case ast.Return(ast.expr() as result):
                    self.leave(f"ret {self.widened(self.value(result), self.returns, statement)}")
                case ast.Expr(ast.Call() as expression):
                    self.value(expression)
                case ast.Expr(ast.Constant(str())) | ast.Pass():
                    pass
                case _:
                    self.refuse(statement)

    def assign(self, target: ast.expr, value: _Value) -> None:
        if isinstance(target, ast.Name):
            if value.kind is None:
                self.refuse(target, "it is given no value")
            kind = self.variables.setdefault(target.id, value.kind)
            self.lines.append(f"store {self.widened(value, kind, target)}, ptr %{target.id}.slot")
            if self.assigned is not None:
                self.assigned = self.assigned | {target.id}
        else:
            self.store(self.place(target), value, target)

    def update(self, statement: ast.stmt, target: ast.expr, operator: ast.operator, change: ast.expr) -> None:
        if not isinstance(target, ast.Name):
            place = self.place(target)
            self.store(place, self.operate(statement, self.load(place), operator, self.value(change)), target)
            return
        before, term = self.value(target), self.value(change)
        if before.kind is float and isinstance(operator, ast.Add):
            term = self.widened(term, float, change)
            self.assign(target, self.emit(float, f"fadd reassoc contract {before}, {term.name}"))
        else:
            self.assign(target, self.operate(statement, before, operator, term))

    def branch(self, condition: _Value, yes: Callable[[], object], no: Callable[[], object]) -> None:
        k, before, ends = next(self.numbers), self.assigned, []
        self.lines.append(f"br {condition}, label %yes.{k}, label %no.{k}")
        for label, write in ((f"yes.{k}", yes), (f"no.{k}", no)):
            self.lines.append(f"{label}:")
            self.assigned = before
            write()
            self.lines.append(f"br label %done.{k}")
            ends += [] if self.assigned is None else [self.assigned]
        self.lines.append(f"done.{k}:")
        self.assigned = set.intersection(*ends) if ends else None

    def loop(self, test: Callable[[], _Value], body: Callable[[], None]) -> None:
        k, before = next(self.numbers), self.assigned
        self.loops.append(_Loop(f"loop.{k}", f"done.{k}"))
        self.lines += [f"br label %loop.{k}", f"loop.{k}:"]
        condition = test()
        self.lines += [f"br {condition}, label %body.{k}, label %done.{k}", f"body.{k}:"]
        body()
        self.lines += [f"br label %loop.{k}", f"done.{k}:"]
        self.loops.pop()
        self.assigned = before

    def count(self, statement: ast.stmt, index: ast.Name, limits: list[ast.expr], body: list[ast.stmt]) -> None:
        """The loop has a counter of its own, so that its index behaves as in Python, in the body and after it."""
        step = ast.unparse(limits[2]) if len(limits) == 3 else "1"
        if not 1 <= len(limits) <= 3 or step not in ("1", "-1"):
            self.refuse(statement, "a range's step must be 1 or -1")
        *first, stop = (self.widened(self.value(each), int, each) for each in limits[:2])
        counter = ast.Name(f"counter.{next(self.numbers)}")
        self.locals.add(counter.id)
        self.assign(counter, first[0] if first else _Value(int, "0"))

        def goes_on() -> _Value:
            return self.emit(bool, f"icmp {'slt' if step == '1' else 'sgt'} {self.value(counter)}, {stop.name}")

        def once() -> None:
            self.assign(index, self.value(counter))
            self.assign(counter, self.emit(int, f"add nsw {self.value(counter)}, {step}"))
            self.block(body)

        self.loop(goes_on, once)

    def leave(self, instruction: str) -> None:
        self.lines += [instruction, f"after.{next(self.numbers)}:"]
        self.assigned = None

    # Memory. A place is a pointer, with the kind of what it points to.

    def place(self, node: ast.expr) -> _Value:
        if isinstance(node, ast.Attribute):
            record = self.value(node.value)
            if not (_is_record(record.kind) and node.attr in record.kind.fields):
                self.refuse(node, "there is no such field")
            kind, place = record.kind.fields[node.attr]
            return self.offset(record, _Value(int, str(place)), kind)
        if not isinstance(node, ast.Subscript):
            self.refuse(node)
        base = self.value(node.value)
        if base.kind == Matrix and isinstance(node.slice, ast.Tuple) and len(node.slice.elts) == 2:
            return self.offset(self.row(base, node.slice.elts[0]), self.index(node.slice.elts[1]), float)
        if base.kind in (Ints, Floats):
            return self.offset(base, self.index(node.slice), int if base.kind == Ints else float)
        if get_origin(base.kind) is list:
            return self.offset(base, self.index(node.slice), get_args(base.kind)[0])
        self.refuse(node)

    def item(self, node: ast.Subscript) -> _Value:
        if isinstance(node.slice, ast.Slice):
            base = self.value(node.value)
            if node.slice.lower is None or node.slice.upper or node.slice.step or base.kind not in (Ints, Floats):
                self.refuse(node, "the only slice is vector[start:]")
            return self.offset(base, self.index(node.slice.lower), base.kind)
        # Only the kind is wanted here, so the code that found it is dropped.
        written, kind = len(self.lines), self.value(node.value).kind
        del self.lines[written:]
        if kind == Matrix and not isinstance(node.slice, ast.Tuple):
            return self.row(self.value(node.value), node.slice)
        return self.load(self.place(node))

    def row(self, matrix: _Value, index: ast.expr) -> _Value:
        start, length = (
            self.load(_Value(Floats, matrix.name)),
            self.load(self.offset(matrix, _Value(int, "1"), int)),
        )
        return self.offset(start, self.emit(int, f"mul {self.index(index)}, {length.name}"), Floats)

    def index(self, node: ast.expr) -> _Value:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            self.refuse(node, "an index cannot be negative")
        found = self.value(node)
        return found if found.kind is int else self.refuse(node, "an index must be an integer")

    def offset(self, base: _Value, words: _Value, kind: Any) -> _Value:
        return self.emit(kind, f"getelementptr inbounds i64, ptr {base.name}, {words}")

    def load(self, place: _Value) -> _Value:
        if place.kind == Matrix:
            return place
        stored = _llvm(int if place.kind is bool else place.kind)
        found = self.emit(place.kind, f"load {stored}, ptr {place.name}, !tbaa {_ACCESS[stored]}")
        return self.emit(bool, f"icmp ne i64 {found.name}, 0") if place.kind is bool else found

    def store(self, place: _Value, value: _Value, node: ast.expr) -> None:
        if place.kind not in _NUMBERS:
            self.refuse(node, "only numbers can be stored")
        value = self.widened(
            self.widened(value, place.kind, node), int if place.kind is bool else place.kind, node
        )
        self.lines.append(f"store {value}, ptr {place.name}, !tbaa {_ACCESS[_llvm(value.kind)]}")

    # Expressions

    def value(self, node: ast.expr) -> _Value:
        match node:
            case ast.Name(name) if name in self.locals:
                if name not in self.variables or (self.assigned is not None and name not in self.assigned):
                    self.refuse(node, "it may have no value here")
                return self.emit(self.variables[name], f"load {_llvm(self.variables[name])}, ptr %{name}.slot")
            case ast.Name(name):
                return self.constant(self.scope.get(name), node)
            case ast.Constant(number):
                return self.constant(number, node)
            case ast.Attribute():
                return self.load(self.place(node))
            case ast.Subscript():
                return self.item(node)
            case ast.UnaryOp(ast.USub(), operand):
                return self.operate(node, _Value(int, "-1"), ast.Mult(), self.value(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return self.emit(bool, f"xor {self.truth(operand)}, true")
            case ast.BinOp(left, operator, right):
                return self.operate(node, self.value(left), operator, self.value(right))
            case ast.BoolOp():
                return self.joined(node, self.condition)
            case ast.Compare(left, [relation], [right]) if type(relation) in _COMPARISONS:
                return self.compare(node, self.value(left), _COMPARISONS[type(relation)], self.value(right))
            case ast.IfExp(test, left, right):
                return self.choose(node, self.truth(test), lambda: self.value(left), lambda: self.value(right))
            case ast.Call(ast.Name(name), arguments, []) if name not in self.locals:
                callee = self.scope.get(name, getattr(builtins, name, None))
                return self.call(node, getattr(callee, "native", callee), [self.value(each) for each in arguments])
        self.refuse(node)

    def truth(self, node: ast.expr) -> _Value:
        if isinstance(node, ast.BoolOp):
            return self.joined(node, self.truth)
        found = self.value(node)
        return found if found.kind is bool else self.compare(node, found, "ne", _Value(int, "0"))

    def condition(self, node: ast.expr) -> _Value:
        found = self.value(node)
        return found if found.kind is bool else self.refuse(node, "`and` and `or` would give this number itself")

    def joined(self, node: ast.BoolOp, read: Callable[[ast.expr], _Value]) -> _Value:
        first, rest = read(node.values[0]), node.values[1:]

        def others() -> _Value:
            return self.joined(ast.BoolOp(node.op, rest), read) if rest[1:] else read(rest[0])

        if isinstance(node.op, ast.And):
            return self.choose(node, first, others, lambda: first)
        return self.choose(node, first, lambda: first, others)

    def choose(self, node: ast.expr, test: _Value, yes: Callable[[], _Value], no: Callable[[], _Value]) -> _Value:
        """Formulas are both evaluated, so that a loop can be vectorized. Whatever touches memory is branched
        to."""
        written, (a, b) = len(self.lines), (yes(), no())
        kind = a.kind if a.kind == b.kind else self.common(node, a, b)
        if not any("ptr %v" in line for line in self.lines[written:]):
            return self.emit(kind, f"select {test}, {self.widened(a, kind, node)}, {self.widened(b, kind, node)}")
        del self.lines[written:]
        result = ast.Name(f"chosen.{next(self.numbers)}")
        self.locals.add(result.id)
        self.variables[result.id] = kind
        self.branch(test, lambda: self.assign(result, yes()), lambda: self.assign(result, no()))
        return self.value(result)

    def compare(self, node: ast.AST, a: _Value, word: str, b: _Value) -> _Value:
        kind = self.common(node, a, b)
        a, b = self.widened(a, kind, node), self.widened(b, kind, node)
        if kind is float:
            return self.emit(bool, f"fcmp {'u' if word == 'ne' else 'o'}{word} {a}, {b.name}")
        return self.emit(bool, f"icmp {'' if word in ('eq', 'ne') else 's'}{word} {a}, {b.name}")

    def operate(self, node: ast.AST, a: _Value, operator: ast.operator, b: _Value) -> _Value:
        kind = self.common(node, a, b)
        kind = float if isinstance(operator, ast.Div) else kind
        a, b = self.widened(a, kind, node), self.widened(b, kind, node)
        if kind is float and (word := (_ARITHMETIC | {ast.Div: "div"}).get(type(operator))):
            return self.emit(float, f"f{word} contract {a}, {b.name}")
        if kind is int and (word := (_ARITHMETIC | _BITWISE).get(type(operator))):
            return self.emit(int, f"{word} {a}, {b.name}")
        self.refuse(node)

    def call(self, node: ast.Call, callee: object, given: list[_Value]) -> _Value:
        if callee is call:
            target = self.emit(Ints, f"inttoptr {given[0]} to ptr")
            return self.emit(None, f"call void {target.name}({', '.join(map(str, given[1:]))})")
        if isinstance(callee, Foreign):
            return self.foreign(callee, [self.widened(each, float, node) for each in given])
        if (built_in := self.built_in(node, callee, given)) is not None:
            return built_in
        if not inspect.isfunction(callee):
            self.refuse(node, "it is no function that can be translated")
        other = _Function(
            f"{callee.__module__}.{callee.__name__}", source_of(callee), callee.__globals__, self.parts
        )
        if len(given) != len(other.arguments):
            self.refuse(node, f"it takes {len(other.arguments)} argument(s)")
        if other.name not in self.parts:
            other.write("internal")
        given = [
            self.widened(each, wanted.kind, node) for each, wanted in zip(given, other.arguments, strict=True)
        ]
        return self.emit(other.returns, f"call {_Value(other.returns, other.name)}({', '.join(map(str, given))})")

    def built_in(self, node: ast.Call, callee: object, given: list[_Value]) -> _Value | None:
        if callee in (min, max) and len(given) == 2:
            a, b = given
            return self.choose(
                node, self.compare(node, b, "lt" if callee is min else "gt", a), lambda: b, lambda: a
            )
        if len(given) != 1 or given[0].kind not in _NUMBERS:
            return None
        (x,) = given
        if callee is abs:
            negated = self.operate(node, _Value(int, "0"), ast.Sub(), x)
            return self.choose(node, self.compare(node, x, "le", _Value(int, "0")), lambda: negated, lambda: x)
        if callee is int and x.kind is float:
            return self.emit(int, f"fptosi {x} to i64")
        if callee in (int, wrapped, float):
            return self.widened(x, float if callee is float else int, node)
        if callee is bits:
            return self.emit(int, f"bitcast {self.widened(x, float, node)} to i64")
        if callee is from_bits:
            return self.emit(float, f"bitcast {self.widened(x, int, node)} to double")
        if callee is single:
            narrow = self.emit(float, f"fptrunc {self.widened(x, float, node)} to float")
            return self.emit(float, f"fpext float {narrow.name} to double")
        return None

    def foreign(self, callee: Foreign, given: list[_Value]) -> _Value:
        arguments = ", ".join(map(str, given))
        if isinstance(callee.target, Exported):
            # Cython's functions end with a flag, which they ignore.
            return self.emit(
                float, f"call double inttoptr (i64 {callee.target.address()} to ptr)({arguments}, i32 0)"
            )
        self.parts[callee.target] = f"declare double @{callee.target}({', '.join(['double'] * len(given))})"
        return self.emit(float, f"call double @{callee.target}({arguments})")

    def constant(self, number: object, node: ast.expr) -> _Value:
        if isinstance(number, Exported):
            return _Value(int, str(number.address()))
        if isinstance(number, bool):
            return _Value(bool, str(number).lower())
        if isinstance(number, int) and -(2**63) <= number < 2**64:
            return _Value(int, str(wrapped(number)))
        if isinstance(number, float):
            return _Value(float, "0x" + struct.pack(">d", number).hex())
        self.refuse(node, "it is no number")

    def common(self, node: ast.AST, a: _Value, b: _Value) -> type:
        if a.kind not in _NUMBERS or b.kind not in _NUMBERS:
            self.refuse(node, "it needs numbers")
        return float if float in (a.kind, b.kind) else int

    def widened(self, value: _Value, kind: Any, node: ast.AST) -> _Value:
        if value.kind == kind or (_is_record(kind) and _is_record(value.kind) and issubclass(value.kind, kind)):
            return value
        if (value.kind, kind) not in _WIDENINGS:
            self.refuse(node, f"it has the type {_named(value.kind)}, where {_named(kind)} is needed")
        return self.emit(kind, _WIDENINGS[value.kind, kind].format(value))

    def emit(self, kind: Any, instruction: str) -> _Value:
        value = _Value(kind, f"%v.{next(self.numbers)}")
        self.lines.append(instruction if kind is None else f"{value.name} = {instruction}")
        return value


def _llvm(kind: Any) -> str:
    return _LLVM.get(kind, "ptr")


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Record)


def _named(kind: Any) -> str:
    return str(getattr(kind, "__metadata__", [getattr(kind, "__name__", kind)])[0])

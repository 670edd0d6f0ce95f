import gzip
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polypath_specs import InputError, holds, normal_form, parse_query, read_query
from polypath_specs.query import Or
from support import query, query2

HEAD = query([(None, None)] * 2, None, outputs=2)
NAMES = ["X_0", "X_1", "Y_0", "Y_1"]
NETWORK = "(declare-network f (declare-input X real [1,2]) (declare-output Y real []))"

# Each strategy gives text, and a function that evaluates it independently of the parser.
variables = st.integers(0, 3).map(lambda i: (NAMES[i], lambda v: v[i]))
numbers = st.sampled_from(["0", "1", "-1.0", "0.5", "-5e-1", "+.25"]).map(
    lambda n: (n, lambda v: Fraction(n))
)
OPERATIONS = {"+": lambda a, b: a + b, "-": lambda a, b: a - b, "*": lambda a, b: a * b}
RELATIONS = {
    "<": lambda a, b: a < b,
    "<=": lambda a, b: a <= b,
    ">": lambda a, b: a > b,
    ">=": lambda a, b: a >= b,
    "=": lambda a, b: a == b,
    "!=": lambda a, b: a != b,
}


def binary(table, left, right):
    return st.tuples(st.sampled_from(sorted(table)), left, right).map(
        lambda t: (f"({t[0]} {t[1][0]} {t[2][0]})", lambda v: table[t[0]](t[1][1](v), t[2][1](v)))
    )


def junctions(parts):
    def join(pair):
        word, operands = pair
        choose = all if word == "and" else any
        return f"({word} {' '.join(p[0] for p in operands)})", lambda v: choose(
            p[1](v) for p in operands
        )

    negated = parts.map(lambda p: (f"(not {p[0]})", lambda v: not p[1](v)))
    return (
        st.tuples(st.sampled_from(["and", "or"]), st.lists(parts, max_size=3)).map(join) | negated
    )


terms = st.recursive(
    variables | numbers, lambda inner: binary(OPERATIONS, inner, inner), max_leaves=4
)
atoms = binary(RELATIONS, variables, numbers) | binary(RELATIONS, terms, terms)
formulas = st.recursive(atoms, junctions, max_leaves=8)


def in_normal_form(disjuncts, forms, values):
    sums = [sum(c * np.prod(values[list(m)]) for m, c in form) for form in forms]
    rows = np.array(sums, float)[disjuncts.form]
    inside = ((disjuncts.lower <= values[:2]) & (values[:2] <= disjuncts.upper)).all(1)
    satisfied = np.where(disjuncts.strict, rows < disjuncts.limit, rows <= disjuncts.limit)
    return (inside[disjuncts.box] & satisfied.all(1)).any()


@given(formulas)
def test_truth_and_normal_form_agree_with_direct_evaluation(formula):
    parsed = parse_query(f"{HEAD}(assert {formula[0]})")
    disjuncts, forms = normal_form(parsed)
    random = np.random.default_rng(0)
    for values in random.choice([-1, -0.5, 0, 0.25, 0.5, 1], (30, 4)):
        expected = formula[1](list(map(Fraction, values)))
        assert holds(parsed, values, [None, None]) == expected
        assert in_normal_form(disjuncts, forms, values) or not expected
    for values in random.normal(size=(10, 4)):  # away from ties it admits nothing more
        assert in_normal_form(disjuncts, forms, values) == formula[1](list(map(Fraction, values)))


CLEAN = query([(-0.5, 2)], "(>= Y_0 1.5)")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "; (assert (<= X_0 0)) é\r"),
        CLEAN.replace("\n", ""),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
        CLEAN.replace("(", "( ").replace(")", "\n)"),
        CLEAN.replace("-0.5", "(- 0.5)").replace("1.5", "15E-1"),
        CLEAN.replace("(>= X_0 -0.5)", "(<= -1 (* 2 X_0))"),
        CLEAN.replace("(>= X_0 -0.5)", "(<= (/ -1 2) X_0 7)"),
        "(set-logic QF_LRA)"
        + CLEAN.replace("declare-const X_0", "declare-fun X_0 ()")
        + "(check-sat)",
    ],
)
def test_spellings_give_the_same_query(files, text):
    disjuncts, forms = normal_form(read_query(files.write(text)))
    assert (disjuncts.lower.tolist(), disjuncts.upper.tolist()) == ([[-0.5]], [[2]])
    assert (forms, disjuncts.limit.tolist()) == ([(((1,), -1),)], [[-1.5]])


def test_gzip(files):
    assert read_query(files.write(gzip.compress(CLEAN.encode()), "q.vnnlib.gz")).size == 2
    with pytest.raises(InputError, match=r"cut\.vnnlib\.gz"):
        read_query(files.write(gzip.compress(CLEAN.encode())[:30], "cut.vnnlib.gz"))


@pytest.mark.parametrize("number", ["0.1", "-0.7", "1e-400", "1.00000000000000000000001", "3"])
def test_decimals_round_outwards(number):
    disjuncts, _ = normal_form(parse_query(query([(number, number)], f"(<= Y_0 {number})")))
    assert disjuncts.lower[0, 0].item() <= Fraction(number) <= disjuncts.upper[0, 0].item()
    assert Fraction(number) <= disjuncts.limit[0, 0].item()


def test_outputs_compare_exactly_and_inputs_in_their_type():
    parsed, types = parse_query(query([(0.1, 0.1)], "(<= Y_0 0.1)")), [np.dtype(np.float32), None]
    assert holds(parsed, np.array([np.float32(0.1), 0.09]), types)
    assert not holds(parsed, np.array([np.float32(0.1), 0.1]), types)  # this float is above 1/10
    assert not holds(parsed, np.array([np.float32(0.1), np.nan]), types)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", ":1: the query is empty"),
        (CLEAN[:-1], ":5: this bracket is never closed"),
        (CLEAN.replace("-0.5))", "-0.5)"), ":3: this bracket is never closed"),
        (CLEAN + ")", ":5: found '\\)' outside"),
        (CLEAN.replace("(>= Y_0", "(>= Y_1"), ":5: Y_1 is not declared"),
        (CLEAN.replace("1.5", "1,5"), ":5: 1,5 is not a number"),
        (CLEAN.replace("1.5", "1.5.2"), ":5: 1.5.2 is not a number"),
        (CLEAN.replace("1.5", "1e999"), ":5: 1e999 is not a number"),
        (CLEAN.replace("1.5", "nan"), ":5: nan is not declared"),
        (CLEAN.replace("1.5", "(/ 1 0)"), ":5: can only divide"),
        (CLEAN.replace("X_0", "X_1"), ":1: X_1: variables are"),
        (CLEAN.replace("Y_0 Real", "Y_0 Int"), ":2: Y_0 must be declared Real"),
        (CLEAN + "(assert " + "(and (or " * 150, "nested deeper than the limit"),
        (CLEAN + "(assert (< 0 (* " + "X_0 " * 70 + ")))", "exceeds the limits"),
        (query2(NETWORK, "(<= X[0,2] 1.0)"), r":3: X\[0,2\] is not declared"),
        (query2(NETWORK.replace("[1,2]", "[99999,99999]")), ":2: a query has from 1 to"),
        (query2(NETWORK.replace("f (", "f (equal-to g) (")), ":2: g is not an earlier network"),
        (query2(NETWORK + NETWORK.replace(" f ", " g ")), ":2: X is declared twice"),
    ],
)
def test_errors_name_the_line(text, message):
    with pytest.raises(InputError, match=message):
        parse_query(text)


def test_version_2_declarations():
    second = """(declare-network g (equal-to f) (declare-input P Real [1, 2])
        (declare-hidden H real [3] "a;b") (declare-output Q real []))"""
    parsed = parse_query(query2(NETWORK + second, "(== X[0, 1] P[0,1])", "(< (- Y Q) H[2])"))
    assert [(d.name, d.start, d.tensor) for d in parsed.networks[1].declarations] == [
        ("P", 3, None),
        ("H", 5, "a;b"),
        ("Q", 8, None),
    ]
    assert holds(parsed, np.array([0, 7, 1, 0, 7, 0, 0, 1, 0.5]), [None] * 5)
    assert not holds(parsed, np.array([0, 7, 1, 0, 7, 0, 0, 0.5, 0.5]), [None] * 5)


def test_many_choices_do_not_multiply_out():
    choices = " ".join(f"(or (<= Y_0 {k}) (>= Y_1 {k}))" for k in range(60))
    disjuncts, forms = normal_form(parse_query(f"{HEAD}(assert (and {choices}))"))
    assert len(disjuncts) <= 4096
    assert sum(isinstance(form, Or) for form in forms) == 60 - 12


def test_120000_disjuncts_share_their_boxes_and_forms():
    cases = (
        f"(and (>= X_0 {k // 2}) (<= X_0 {k // 2}.5) ({'<>'[k % 2]}= Y_0 {k}))"
        for k in range(120_000)
    )
    disjuncts, forms = normal_form(parse_query(query([(None, None)], f"(or {' '.join(cases)})")))
    assert (len(disjuncts), len(disjuncts.lower), len(forms)) == (120_000, 60_000, 2)
    assert disjuncts.upper[disjuncts.box[-1], 0] == 59_999.5


def test_a_file_that_unpacks_beyond_the_limit_is_refused(files):
    bomb = files.write(gzip.compress(b" " * 2**24) * 17, "bomb.vnnlib.gz")
    with pytest.raises(InputError, match="larger than the limit of 256 MiB"):
        read_query(bomb)


def test_too_many_cells_are_refused():
    choices = " ".join(f"(<= X_{i} 0)" for i in range(12_000))
    with pytest.raises(InputError, match="more than the limit"):
        normal_form(parse_query(query([(None, None)] * 12_000, f"(or {choices})")))


def test_long_chains_and_deep_alternations_stay_small():
    chain = "".join(f"(or (>= Y_0 {k}) " for k in range(5000)) + ")" * 5000
    assert len(normal_form(parse_query(f"{HEAD}(assert {chain})"))[0]) == 5000
    deep = "(>= Y_0 0)"
    for k in range(80):  # each level would double the disjuncts
        deep = f"(and (or (>= Y_0 {k}) (<= Y_1 {k})) (or (<= Y_0 -{k}) {deep}))"
    assert len(normal_form(parse_query(f"{HEAD}(assert {deep})"))[0]) < 1000

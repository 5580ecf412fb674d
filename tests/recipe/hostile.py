"""Recipes past each limit, with words that the refusal must hold."""

from tests.recipe.samples import group, prune, span

VALID = group(span(0, 1))


def _levels(first, later, count):
    lines = [first, *(later.format(n=n, m=n - 1) for n in range(1, count))]
    return "\n".join([*lines, VALID])


def _ending_at(expression):
    return group(span(0, f'"eval({expression})"'))


HOSTILE = {
    "size": (lambda: "#" * 50_000_000 + f"\n{VALID}", "4 MiB"),
    "values": (lambda: f"a: [{'1,' * 1_000_000}]\n{VALID}", "150,000 values"),
    "documents": (lambda: "#\n" + "---\n" * 1_000_000, "150,000 values"),
    "modifiers": (lambda: f"- &m {span(0, 1)[2:]}" + "- *m\n" * 20_000, "10,000"),
    "brackets": (lambda: f"a: {'[' * 1_000_000}\n{VALID}", "50 levels"),
    "dashes": (lambda: f"{'- ' * 1_000_000}x\n", "50 levels"),
    "alias doubling": (lambda: _levels("a0: &a0 x", "a{n}: &a{n} [*a{m}, *a{m}]", 40), "values"),
    "alias nesting": (lambda: _levels("a0: &a0 x", "a{n}: &a{n} [*a{m}]", 200), "50 levels"),
    "aliased text": (lambda: f"a: &a {'x' * 100_000}\nb: [{'*a,' * 10_000}]\n{VALID}", "values"),
    "merge doubling": (
        lambda: _levels("a0: &a0 {x: 1}", "a{n}: &a{n} {{<<: [*a{m}, *a{m}]}}", 40),
        "values",
    ),
    "variable doubling": (lambda: _levels("a0: x", "a{n}: [eval(a{m}), eval(a{m})]", 40), "values"),
    "variable nesting": (lambda: _levels("a0: x", "a{n}: [eval(a{m})]", 200), "50 levels"),
    "variable squaring": (lambda: _levels("a0: 9", "a{n}: eval(a{m} * a{m})", 60), "1e100"),
    "tower": (lambda: _ending_at("9**9**9"), "1e100"),
    "product": (lambda: _ending_at("*".join(["10**99"] * 20)), "1e100"),
    "digits": (lambda: "a: " + "9" * 1_000_000 + "\n" + _ending_at("a + 1"), "not a number"),
    "long expression": (lambda: _ending_at("1+" * 500_000 + "1"), "1,000 characters"),
    "deep expression": (lambda: _ending_at("-" * 900 + "1"), "100 operations"),
    "faults": (lambda: f"a: [{'*nothing,' * 100_000}]\n{VALID}", "500 faults"),
    "unknown fields": (
        lambda: prune(0, 1, **{f"field{n}": 1 for n in range(50_000)}),
        "500 faults",
    ),
    "cycles": (lambda: "".join(f"a{n}: eval(a{n})\n" for n in range(999)) + VALID, "20 cycles"),
    "unrolling": (lambda: prune(0, 1, params="'re:((.*){999}){999}y'"), "too long to match"),
    "open comments": (lambda: "<!--" * 500_000 + "\n", "not a recipe"),
}

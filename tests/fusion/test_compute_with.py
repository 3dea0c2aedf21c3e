import pytest
from support.fused import checked, refusal
from support.stage_programs import outline, schedule_of

import tir

F, G, H = (f"{name}[x:2] = X[x] * {n}" for n, name in enumerate("fgh", 2))
SUM = "o[x:2] = f[x] + g[x] + h[x]"
PARAMS = ("X[16]", "o")


def join(sch, child, parent, depth=0):
    sch.compute_with(child, sch.get_loops(parent)[depth])


def test_w1_unequal_extents_share_one_loop_and_keep_their_counts():
    sch = schedule_of("f[x:4] = X[x]", "g[x:5] = X[x + 2] * 2", "o[x:4] = f[x] + g[x] + g[x + 1]", params=PARAMS)
    join(sch, "g", "f")
    assert outline(sch) == "x{f g} x{o}"
    stats = checked(sch)
    assert (stats.stores["f"], stats.stores["g"]) == (4, 5)


def test_w2_rows_alternate():
    stages = "f[y:2, x:2] = X[y + x]", "g[y:2, x:3] = X[y * x]", "o[y:2, x:2] = f[y, x] + g[y, x] + g[y, x + 1]"
    sch = schedule_of(*stages, params=PARAMS)
    join(sch, "g", "f")
    assert outline(sch) == "y{x{f} x{g}} y{x{o}}"
    join(sch, "g", "f", 1)
    assert outline(sch) == "y{x{f g}} y{x{o}}"
    assert checked(sch).stores["f"] == 4


@pytest.mark.parametrize(("links", "order"), [("gf hf", "f g h"), ("gf hg", "f g h"), ("fg gh", "h g f")])
def test_w3_the_parent_runs_first(links, order):
    sch = schedule_of(F, G, H, SUM, params=PARAMS)
    for child, parent in links.split():
        join(sch, child, parent)
    assert outline(sch) == f"x{{{order}}} x{{o}}"
    checked(sch)


def test_w4_the_producers_of_all_members_come_first():
    stages = "a[x:2] = X[x]", "f[x:2] = a[x] + 1", "b[x:2] = X[x] * 2", "g[x:2] = b[x] + 1", "o[x:2] = f[x] + g[x]"
    sch = schedule_of(*stages, params=PARAMS)
    join(sch, "g", "f")
    assert outline(sch) == "x{a} x{b} x{f g} x{o}"
    checked(sch)


def updated():
    updates = "f1: f[x:2] = f[x] * 3", "f2: f[x:2] = f[x] + 7", "g1: g[x:2] = g[x] - 5"
    return schedule_of(F, *updates[:2], G, updates[2], "o[x:2] = f[x] + g[x]", params=PARAMS)


def test_w5_definitions_fuse_one_by_one():
    sch = updated()
    join(sch, "g", "f")
    join(sch, "g1", "f1")
    assert outline(sch) == "x{f g} x{f1 g1} x{f2} x{o}"
    checked(sch)


@pytest.mark.parametrize("link", ["gf", "fg"])
def test_w6_dependent_stages_fuse_only_where_it_is_safe(link):
    sch = schedule_of(F, "g[x:2] = 2 * f[x]", "o[x:2] = g[1 - x]", params=PARAMS)
    join(sch, *link)
    assert outline(sch) == "x{f g} x{o}"
    assert checked(sch).allocated["f"] == 1
    sch = schedule_of(F, "g[x:2] = 2 * f[1 - x]", "o[x:2] = g[x]", params=PARAMS)
    found = refusal(sch, lambda: join(sch, *link), r"writes f\[1\] only after").counterexample
    assert (found.first, found.element) == ({"x_": 1}, (1,))


def test_w7_the_stage_in_between_is_named():
    sch = schedule_of(F, "g[x:2] = 2 * f[x]", "h[x:2] = g[x] + 1", SUM, params=PARAMS)
    refusal(sch, lambda: join(sch, "h", "f"), "block g must run in between.*g must follow f and h must follow g")


@pytest.mark.parametrize("links", ["gf fg", "gf hg fh"])
def test_w8_a_ring_of_links_is_refused(links):
    sch = schedule_of(F, G, H, SUM, params=PARAMS)
    *earlier, last = links.split()
    for link in earlier:
        join(sch, *link)
    refusal(sch, lambda: join(sch, *last), "already share")


def test_w9_a_cycle_between_groups_is_spelt_out():
    stages = "a[x:2] = X[x]", "c[x:2] = X[x] * 2", "b[x:2] = c[x] + 1", "d[x:2] = a[x] + 1", "o[x:2] = b[x] + d[x]"
    sch = schedule_of(*stages, params=PARAMS)
    join(sch, "b", "a")
    refusal(sch, lambda: join(sch, "d", "c"), "blocks a and b .* cycle: b must follow c and d must follow a")


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [(("f", "g1"), ("f1", "g"), "g1 must follow g and f1 must follow f"), (("f", "g"), ("f2", "g"), "block f1 must")],
)
def test_w10_definitions_keep_their_order(first, second, message):
    sch = updated()
    join(sch, *first)
    refusal(sch, lambda: join(sch, *second), message)


def test_w11_each_misuse_has_its_own_error():
    sch = schedule_of(F, G, H, "o[x:2] = g[x] + h[x]", params=PARAMS)
    refusal(sch, lambda: join(sch, "g", "f"), "nothing uses what block f writes")
    refusal(sch, lambda: join(sch, "g", "g"), "the loop is its own")

    sch = schedule_of(F, G, H, SUM, params=PARAMS)
    (gone,) = sch.get_loops("f")
    sch.compute_inline("f")
    refusal(sch, lambda: sch.compute_with("g", gone), "no longer exists")
    sch.parallel(*sch.get_loops("h"))
    refusal(sch, lambda: join(sch, "g", "h"), "block h is parallel and .* block g is serial")

    sch = schedule_of(F, G, H, SUM, params=PARAMS)
    sch.compute_at("g", *sch.get_loops("o"), preserve_unit_loops=True)
    refusal(sch, lambda: join(sch, "g", "f"), "compute levels differ, as block g is computed at")
    refusal(sch, lambda: join(sch, "f", "g", 1), "compute levels differ, as block g is computed at")


def test_the_loop_handle_outlives_a_longer_member():
    stages = F, "g[x:3] = X[x]", "h[x:5] = X[x] + 1", "o[x:2] = f[x] + g[x + 1] + h[x + 3]"
    sch = schedule_of(*stages, params=PARAMS)
    (loop,) = sch.get_loops("f")
    sch.compute_with("g", loop)
    sch.compute_with("h", loop)
    assert sch.get(loop).length == 5
    sch.parallel(sch.split(loop, [None, 2])[0])
    assert [checked(sch).stores[name] for name in "fgh"] == [2, 3, 5]


@pytest.mark.parametrize("sizes", [{"n": 3, "m": 7}, {"n": 7, "m": 3}])
def test_symbolic_extents(sizes):
    sch = schedule_of("f[y:n, x:m] = X[y, x] + 1", "g[y:m, x:n] = X[x, y] * 2", params=("X[n, m]", "f", "g"))
    join(sch, "g", "f", 1)
    assert outline(sch) == "y{x{f g}}"
    assert dict(checked(sch, sizes).stores) == {"f": 21, "g": 21}


def test_placed_producers_move_with_their_consumer():
    stages = "p[y:4, x:4] = X[y + x]", "f[y:3, x:4] = p[y, x] + p[y + 1, x]", "q[y:5, x:3] = X[y * x]"
    sch = schedule_of(*stages, "g[y:5, x:2] = q[y, x] + q[y, x + 1]", params=("X[16]", "f", "g"))
    sch.compute_at("p", sch.get_loops("f")[0])
    sch.compute_at("q", sch.get_loops("g")[0])
    join(sch, "g", "f", 1)
    assert outline(sch) == "y{a{a{p}} a{q} x{f g}}"
    checked(sch)


def test_a_tiled_member_joins_an_untiled_one():
    sch = schedule_of("f[x:10] = X[x] + 1", "g[x:4] = X[x] * 2", params=("X[16]", "f", "g"))
    sch.split(*sch.get_loops("f"), [None, 4])
    refusal(sch, lambda: join(sch, "g", "f", 1), "2 loops would be shared, and it has 1")
    join(sch, "g", "f")
    assert dict(checked(sch).stores) == {"f": 10, "g": 4}


def test_a_reader_stays_ahead_of_an_overwrite():
    sch = schedule_of(F, "g[x:2] = X[1 - x]", "X[x:2] = 0", params=("X[2]", "f", "g"))
    join(sch, "X", "f")
    assert outline(sch) == "x{g} x{f X}"
    checked(sch)
    refusal(sch, lambda: join(sch, "g", "f"), "only after")


def test_parts_of_one_buffer_are_no_obstacle():
    text = '@T.prim_func\ndef main(X: T.Buffer((4,), "int32"), C: T.Buffer((12,), "int32")):\n'
    for part, name in enumerate("fgh"):
        text += f'    for x in range({part}, {part + 4}):\n        with T.block("{name}"):\n'
        text += f"            v = T.axis.spatial(4, x - {part})\n            C[v * 3 + {part}] = X[v] + {part}\n"
    sch = tir.Schedule(tir.parse(text))
    join(sch, "h", "f")
    assert outline(sch) == "x{f h} x{g}"
    checked(sch)


def test_shared_parallel_loops_are_proved_again():
    sch = schedule_of("f[x:4] = X[x]", "o[x:4] = f[x] + f[T.max(x - 1, 0)]", params=PARAMS)
    serial = sch.copy()
    join(serial, "o", "f")
    checked(serial)
    for name in "fo":
        sch.parallel(*sch.get_loops(name))
    assert refusal(sch, lambda: join(sch, "o", "f"), "is parallel").counterexample


def test_a_producer_that_recomputes_its_halo_serves_both_members():
    stages = "p[x:6] = X[x] * 3", "f[x:4] = p[x] + p[x + 2]", "g[x:4] = p[x + 1]"
    sch = schedule_of(*stages, params=("X[16]", "f", "g"))
    sch.compute_at("p", *sch.get_loops("f"))
    join(sch, "g", "f")
    assert checked(sch).allocated["p"] == 3


@pytest.mark.parametrize("rows", [8, 6])
def test_a_producer_slides_under_two_consumers(rows):
    stages = "p[x:11] = X[x] * 3", "f[x:8] = p[x] + p[x + 1]", f"g[x:{rows}] = p[x + 1] * p[x + 2]"
    sch = schedule_of(*stages, params=("X[16]", "f", "g"))
    (loop,) = sch.get_loops("g")
    sch.compute_with("f", loop)
    sch.compute_at("p", loop)
    sch.store_at("p", None)
    stats = checked(sch)
    assert stats.stores["p"] <= 10
    assert stats.allocated["p"] == 3


def test_merge_stands_where_the_last_loop_did_and_runs_the_bodies_as_listed():
    stages = [f"{name}[y:2, x:3] = X[y + x] * {n}" for n, name in enumerate("fgh")]
    for names, expected in [("fh", "y{x{g}} y{x{f h}}"), ("hf", "y{x{h f}} y{x{g}}"), ("hfg", "y{x{h f g}}")]:
        sch = schedule_of(*stages, params=("X[16]", *"fgh"))
        merged = sch.merge(*[sch.get_loops(name)[1] for name in names])
        assert (outline(sch), sch.get(merged).var.name) == (expected, "x__m")
        checked(sch)


def test_merge_refusals():
    sch = schedule_of(F, "g[x:2] = f[1 - x]", "h[x:2, z:2] = g[x]", params=("X[16]", "h"))
    (f,), (g,), (h, inner) = map(sch.get_loops, "fgh")
    assert refusal(sch, lambda: sch.merge(f, g), "only after").counterexample
    assert refusal(sch, lambda: sch.merge(f, h), "block f writes").counterexample
    assert refusal(sch, lambda: sch.merge(h, g), "block g writes").counterexample
    refusal(sch, lambda: sch.merge(f), "at least two")
    refusal(sch, lambda: sch.merge(f, f), "one is, or is inside")
    refusal(sch, lambda: sch.merge(h, inner), "one is, or is inside")
    refusal(sch, lambda: sch.merge(g, inner), "equally deep")

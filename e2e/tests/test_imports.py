"""The check of the direction of imports, on small crates. These need no server."""

import pytest

from harness.imports import faults

FLOORS = ("cli", "operator", "engine", "store", "core", "api", "cancel")
LIB = "".join(f"mod {floor};\n" for floor in FLOORS) + "#[cfg(test)]\nmod sim;\n"


@pytest.fixture
def check(tmp_path):
    """Each keyword is a file under src, with `__` for a slash."""

    def run(**files):
        for name, text in ({"lib": LIB} | dict.fromkeys([*FLOORS, "sim"], "") | files).items():
            path = tmp_path / "src" / f"{name.replace('__', '/')}.rs"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return faults(tmp_path)

    return run


def test_imports_may_point_down_and_the_simulation_may_import_anything(check):
    assert check(cli="use crate::{api::A, operator};", engine="use super::store::S;", sim="use crate::cli::C;") == []


@pytest.mark.parametrize(
    "code",
    [
        "use crate::engine::Job;",
        "use crate::{api::{self, A}, engine::{Job as Task,},};",
        "pub(crate) use super::engine::Job;",
        "fn f() { let job = crate::engine::Job::<u8>::new(); }",
        "mod inner { fn f(_: super::super::engine::Job) {} }",
        "use crate as root; fn f(_: root::engine::Job) {}",
        "fn f<'a>(_: &'a str) -> char { '\"' } type T = crate::engine::Job; const S: &str = \"\";",
        "#[cfg(test)] mod tests { use crate::engine::Job; }",
    ],
)
def test_an_import_from_above_is_found_however_it_is_written(check, code):
    assert check(store=f"\n{code}") == ["src/store.rs:2: store imports crate::engine::Job, from a floor above it"]


def test_comments_and_literals_import_nothing(check):
    code = '// crate::cli::A\n/* /* */ crate::cli::B */ const S: [&str; 2] = ["\\"crate::cli::C", r#""crate::cli::D"#];'
    assert check(store=code) == []


def test_a_new_top_level_module_needs_a_floor(check):
    assert check(lib=LIB + "mod extra;", extra="") == ["src/lib.rs: extra has no floor; give it one in FLOORS"]


def test_only_test_code_may_name_the_simulation(check):
    code = """#[cfg(test)] mod model;
        #[cfg(test)] impl<A, B> T for S<A, B> { fn f() { crate::sim::a(); } }
        struct S { #[cfg(test)] dice: crate::sim::B, world: crate::sim::InAField }
        fn f() { #[cfg(test)] if crate::sim::c() { } else { crate::sim::d() } crate::sim::in_a_body(); }"""
    found = check(store=code, store__model="use crate::sim::E;")
    assert found == [
        "src/store.rs:3: product code names crate::sim::InAField",
        "src/store.rs:4: product code names crate::sim::in_a_body",
    ]


@pytest.mark.parametrize(
    "code",
    [
        "use kube::{ResourceExt, Api};",
        "use kube::runtime::watcher;",
        "fn f(_: kube::Client) {}",
        "use kube::api; fn f(_: api::Api<P>) {}",
    ],
)
def test_only_the_top_floors_reach_the_api_server(check, code):
    (found,) = check(cli=code, operator=code, engine=code, api="use kube::{CustomResource, api::ObjectMeta};")
    assert found.startswith("src/engine.rs:1: engine uses kube::")


def test_a_parent_and_its_children_may_import_each_other(check):
    parent = "mod a; mod b; use self::a::A; pub struct Shared;"
    assert check(engine=parent, engine__a="use super::{Shared, b::B};", engine__b="use super::Shared;") == []


def test_a_circle_is_found_through_a_subfolder_and_through_re_exports(check):
    (found,) = check(
        engine="mod a; mod b; mod c; mod d; pub use a::*; pub use self::c::C;",
        engine__a="pub struct A; use super::b::B;",
        engine__b__mod="mod inner;",
        engine__b__inner="fn f(_: crate::engine::C) {}",
        engine__c="use super::{A, d::D};",
        engine__d="#[cfg(test)] use super::A;",
    )
    assert found.splitlines() == [
        "src/engine: a circle of imports between a, b, c",
        "  src/engine/a.rs:1: a imports b::B",
        "  src/engine/b/inner.rs:1: b imports c::C",
        "  src/engine/c.rs:1: c imports a::A",
    ]

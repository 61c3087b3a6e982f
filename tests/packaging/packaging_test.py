"""Each way to get Quarry into a program, tried outside the checkout.

Most cases install the build that is under test. One more build serves for both the archive of
`meson dist` and the subproject.
"""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(os.environ["QUARRY_SOURCE"])
BUILD = os.environ["QUARRY_BUILD_ROOT"]
ARCH = os.environ["QUARRY_GPU_ARCH"]
VERSION = os.environ["QUARRY_VERSION"]
# Meson points this at the build that runs the tests.
os.environ.pop("LD_LIBRARY_PATH", None)


def run(*command, cwd=None, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        raise AssertionError(f"{shlex.join(map(str, command))}\n{result.stdout}{result.stderr}")
    return result.stdout


def commit_all(folder):
    run("git", "init", cwd=folder)
    run("git", "add", "--all", cwd=folder)
    identity = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "--message=Snapshot", cwd=folder)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The sources as they stand, committed or not."""
    ignore = shutil.ignore_patterns(".git", ".deps", "build", "build-*", ".*_cache")
    folder = shutil.copytree(SOURCE, tmp_path_factory.mktemp("sources") / "quarry", ignore=ignore)
    commit_all(folder)
    return folder


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """The build under test, installed. It lies elsewhere than it was configured for."""
    folder = tmp_path_factory.mktemp("installed")
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", folder)
    return folder / Path(os.environ["QUARRY_PREFIX"]).relative_to("/")


@pytest.fixture(scope="module")
def static_prefix(prefix, tmp_path_factory):
    """What -Ddefault_library=static installs."""
    folder = tmp_path_factory.mktemp("static") / "prefix"
    return shutil.copytree(prefix, folder, ignore=shutil.ignore_patterns("*.so*"))


def libdir(root):
    return next(root.rglob("quarry.pc")).parents[1]


def pkg_config(root, *options):
    """Only Quarry's own file can be found, so it cannot lean on spdlog's."""
    command = ["pkg-config", f"--define-variable=prefix={root}", *options, "--cflags", "--libs"]
    folder = libdir(root) / "pkgconfig"
    return shlex.split(run(*command, "quarry", PKG_CONFIG_LIBDIR=folder, PKG_CONFIG_PATH=""))


def needed_libraries(file):
    return " ".join(re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "--dynamic", file)))


@pytest.fixture(autouse=True)
def in_consumer_project(tmp_path, monkeypatch):
    """Runs each test in a copy of its own of consumer/, with room for other folders beside it."""
    monkeypatch.chdir(shutil.copytree(SOURCE / "tests/packaging/consumer", tmp_path / "consumer"))


def compile_consumer(*command):
    run(*command, "-std=c++20", "-o", "consumer")


def check_program(name, *, shared):
    program = Path(name).absolute()
    assert run(program) == "45 caught\n"
    assert ("libquarry" in needed_libraries(program)) == shared
    assert "libcudart" in needed_libraries(program), "it has a second CUDA runtime"


def test_gxx_links_the_shared_library_through_pkg_config(prefix):
    compile_consumer("g++", "main.cpp", *pkg_config(prefix))
    check_program("consumer", shared=True)


def test_gxx_links_the_static_library_through_pkg_config(static_prefix):
    compile_consumer("g++", "main.cpp", *pkg_config(static_prefix, "--static"))
    check_program("consumer", shared=False)


def test_nvcc_links_the_shared_library_through_pkg_config(prefix):
    compile_consumer("nvcc", "-x", "cu", "main.cpp", *pkg_config(prefix))
    check_program("consumer", shared=True)


def test_nvcc_links_the_static_library_through_pkg_config(static_prefix):
    compile_consumer("nvcc", "-x", "cu", "main.cpp", *pkg_config(static_prefix, "--static"))
    check_program("consumer", shared=False)


def test_meson_finds_it(prefix):
    search = libdir(prefix) / "pkgconfig"
    relocate = f"pkg-config --define-variable=prefix={prefix}"
    run("meson", "setup", "build", PKG_CONFIG_PATH=search, PKG_CONFIG=relocate)
    run("meson", "compile", "-C", "build")
    check_program("build/consumer", shared=True)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_finds_it_unless_the_version_is_wrong(prefix):
    configure = ["cmake", "-GNinja", "-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix}"]
    with pytest.raises(AssertionError, match="compatible"):
        run(*configure, "-DWANTED_VERSION=99")
    run(*configure, f"-DWANTED_VERSION={VERSION}")
    run("cmake", "--build", "build")
    check_program("build/consumer", shared=True)
    check_program("build/static-consumer", shared=False)


def test_the_command_runs(prefix):
    assert run(prefix / "bin/quarry", "--version") == f"quarry {VERSION}\n"


def test_the_shared_library_is_versioned_and_needs_no_logging_library(prefix):
    library = libdir(prefix) / f"libquarry.so.{VERSION}"
    assert re.search(r"SONAME.*libquarry\.so\.\d", run("readelf", "--dynamic", library))
    assert not re.search("spdlog|fmt|libcuda.so", needed_libraries(library))


def test_the_shared_library_exports_only_what_the_headers_declare(prefix):
    headers = "".join(file.read_text() for file in (prefix / "include").rglob("*.*"))
    declared = set(re.findall(r"\w+", " ".join(re.findall(r"QUARRY_API[^;{]*", headers))))
    command = ["nm", "--dynamic", "--demangle", "--defined-only", "--format=just-symbols"]
    symbols = run(*command, libdir(prefix) / "libquarry.so").splitlines()
    assert "quarry::Allocator::trim()" in symbols
    for symbol in symbols:
        if symbol.startswith("quarry_python_"):  # Only the Python package calls these.
            continue
        name = re.search(r"quarry::(?:detail::)?(\w+)[^ ]*?(?:[(<]|$)", symbol)
        assert (name[1] if name else symbol) in declared, symbol


def unpack_archive(repository, work):
    build = work / "dist-build"
    run("meson", "setup", build, repository, "-Dtests=disabled", "-Dtools=disabled")
    run("meson", "dist", "-C", build, "--no-tests", "--formats=gztar")
    shutil.unpack_archive(build / f"meson-dist/quarry-{VERSION}.tar.gz", work)
    return work / f"quarry-{VERSION}"


def test_the_archive_installs_through_a_git_wrap_without_tests_or_tools(repository, tmp_path):
    source = unpack_archive(repository, tmp_path)
    commit_all(source)
    # This fails if a test or a tool lacks a source file.
    run("meson", "setup", tmp_path / "whole", source)

    Path("subprojects").mkdir()
    Path("subprojects/quarry.wrap").write_text(
        f"[wrap-git]\nurl = {source.as_uri()}\nrevision = HEAD\n\n"
        "[provide]\ndependency_names = quarry\n"
    )
    root = Path("prefix").absolute()
    options = ["--force-fallback-for=quarry", f"-Dquarry:gpu_arch={ARCH}", "-Ddebug=false"]
    options += ["-Dquarry:optimization=0", f"--prefix={root}"]
    run("meson", "setup", "build", *options)
    run("meson", "compile", "-C", "build")
    check_program("build/consumer", shared=True)
    for folder in ("tests", "tools"):
        assert not Path("build/subprojects/quarry", folder).exists()

    run("meson", "install", "-C", "build")
    for folder in ("build", "subprojects", source):
        shutil.rmtree(folder)
    compile_consumer("g++", "main.cpp", *pkg_config(root))
    check_program("consumer", shared=True)


# What stands in for each dependency's repository: where its files go, and the system's copy.
LOCAL_SOURCES = {
    "spdlog": {"include/spdlog": "/usr/include/spdlog"},
    "cli11": {"include/CLI": "/usr/include/CLI"},
    "nlohmann_json": {"include/nlohmann": "/usr/include/nlohmann"},
    "gtest": {".": "/usr/src/googletest"},
}


def serve_locally(wrap, files):
    """Points the wrap at a local repository that has its revision as a tag."""
    upstream = Path("upstream", wrap.stem).absolute()
    for place, original in files.items():
        if not Path(original).is_dir():
            pytest.skip(f"needs {original}")
        shutil.copytree(original, upstream / place)
    commit_all(upstream)
    text = wrap.read_text()
    run("git", "tag", re.search(r"revision = (.*)", text)[1], cwd=upstream)
    wrap.write_text(re.sub(r"url = .*", f"url = {upstream.as_uri()}", text))


def test_the_wraps_stand_in_for_the_system_packages(repository):
    run("git", "clone", repository, "wrapped")
    for name, files in LOCAL_SOURCES.items():
        serve_locally(Path(f"wrapped/subprojects/{name}.wrap"), files)
    options = ["--wrap-mode=forcefallback", "-Doptimization=0", f"-Dgpu_arch={ARCH}"]
    run("meson", "setup", "wrapped/build", "wrapped", *options)

    # One user of each dependency shows that the flags are right, at a fraction of a full build.
    ninja = ["ninja", "-C", "wrapped/build"]
    users = ["lib/support/log.cpp", "tools/command/main.cpp", "tools/command/replay.cpp"]
    users.append("tests/harness/main.cpp")
    run(*ninja, "subprojects/gtest/libgtest.a", *(f"../{user}^" for user in users))
    included = run(*ninja, "-t", "deps")
    for name in LOCAL_SOURCES:
        assert f"subprojects/{name}/" in included

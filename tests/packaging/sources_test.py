"""Each way to build the sources. One build serves for both `meson dist` and the subproject."""

import os
import re
import shutil
from pathlib import Path

import pytest
from steps import (
    ARCH,
    CXX,
    SOURCE,
    VERSION,
    check_program,
    commit_all,
    compile_consumer,
    pkg_config,
    run,
)


def configure_library(*options, **variables):
    run(
        "meson", "setup", "b", SOURCE, "-Dtests=disabled", "-Dtools=disabled", *options, **variables
    )


def architectures(kind):
    commands = Path("b/compile_commands.json").read_text()
    return {int(number) for number in re.findall(rf"code={kind}_(\d+)", commands)}


def test_gpu_arch_takes_a_list():
    configure_library("-Dgpu_arch=sm_80, 9.0")
    assert (architectures("sm"), architectures("compute")) == ({80, 90}, {90})


def test_common_has_machine_code_for_each_gpu_of_the_toolkit():
    configure_library()
    gpus = [int(number) for number in re.findall(r"sm_(\d+)", run("nvcc", "--list-gpu-code"))]
    assert gpus
    for gpu in gpus:
        assert any(code // 10 == gpu // 10 and code <= gpu for code in architectures("sm")), gpu


def test_the_toolkit_is_found_through_a_wrapper_around_nvcc():
    wrapper = Path("bin/nvcc").absolute()
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec "{shutil.which("nvcc")}" "$@"\n')
    wrapper.chmod(0o755)
    configure_library(PATH=f"{wrapper.parent}:{os.environ['PATH']}")
    described = "b/meson-private/quarry.pc"
    for name, file in {"cudaincludedir": "cuda_runtime.h", "cudalibdir": "libcudart.so"}.items():
        assert Path(run("pkg-config", f"--variable={name}", described).strip(), file).exists()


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
    options += ["-Dquarry:optimization=0", "-Dquarry:join_sources=library", f"--prefix={root}"]
    run("meson", "setup", "build", *options)
    run("meson", "compile", "-C", "build")
    check_program("build/consumer", shared=True)
    for folder in ("tests", "tools"):
        assert not Path("build/subprojects/quarry", folder).exists()

    run("meson", "install", "-C", "build")
    for folder in ("build", "subprojects", source):
        shutil.rmtree(folder)
    compile_consumer(CXX, "main.cpp", *pkg_config(root))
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

"""Each way to get Quarry into a program, tried outside the checkout.

Most cases install the build that is under test. One more build serves for both the archive of
`meson dist` and the subproject.
"""

import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

SOURCE = Path(os.environ["QUARRY_SOURCE"])
BUILD = os.environ["QUARRY_BUILD_ROOT"]
ARCH = os.environ["QUARRY_GPU_ARCH"]
VERSION = os.environ["QUARRY_VERSION"]
# Meson points this at the build that runs the tests.
os.environ.pop("LD_LIBRARY_PATH", None)

WORK = Path(unittest.enterModuleContext(tempfile.TemporaryDirectory(prefix="quarry-")))


def run(*command, cwd=WORK, **variables):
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


@functools.cache
def repository():
    """The sources as they stand, committed or not."""
    ignore = shutil.ignore_patterns(".git", ".deps", "build", "build-*", ".*_cache")
    folder = shutil.copytree(SOURCE, WORK / "repository", ignore=ignore)
    commit_all(folder)
    return folder


@functools.cache
def prefix():
    """The build under test, installed. It lies elsewhere than it was configured for."""
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", WORK / "installed")
    return WORK / "installed" / Path(os.environ["QUARRY_PREFIX"]).relative_to("/")


@functools.cache
def static_prefix():
    """What -Ddefault_library=static installs."""
    return shutil.copytree(prefix(), WORK / "static", ignore=shutil.ignore_patterns("*.so*"))


def libdir(root):
    return next(root.rglob("quarry.pc")).parents[1]


def pkg_config(root, *options):
    """Only Quarry's own file can be found, so it cannot lean on spdlog's."""
    command = ["pkg-config", f"--define-variable=prefix={root}", *options, "--cflags", "--libs"]
    folder = libdir(root) / "pkgconfig"
    return shlex.split(run(*command, "quarry", PKG_CONFIG_LIBDIR=folder, PKG_CONFIG_PATH=""))


def needed_libraries(file):
    return " ".join(re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "--dynamic", file)))


class ConsumerTest(unittest.TestCase):
    def setUp(self):
        self.folder = WORK / self.id()
        shutil.copytree(SOURCE / "tests/packaging/consumer", self.folder)

    def compile(self, *command):
        run(*command, "-std=c++20", "-o", "consumer", cwd=self.folder)

    def check_program(self, name, *, shared):
        program = self.folder / name
        self.assertEqual(run(program), "45 caught\n")
        self.assertEqual("libquarry" in needed_libraries(program), shared)
        self.assertIn("libcudart", needed_libraries(program), "it has a second CUDA runtime")


class Installed(ConsumerTest):
    def test_gxx_links_the_shared_library_through_pkg_config(self):
        self.compile("g++", "main.cpp", *pkg_config(prefix()))
        self.check_program("consumer", shared=True)

    def test_gxx_links_the_static_library_through_pkg_config(self):
        self.compile("g++", "main.cpp", *pkg_config(static_prefix(), "--static"))
        self.check_program("consumer", shared=False)

    def test_nvcc_links_the_shared_library_through_pkg_config(self):
        self.compile("nvcc", "-x", "cu", "main.cpp", *pkg_config(prefix()))
        self.check_program("consumer", shared=True)

    def test_nvcc_links_the_static_library_through_pkg_config(self):
        self.compile("nvcc", "-x", "cu", "main.cpp", *pkg_config(static_prefix(), "--static"))
        self.check_program("consumer", shared=False)

    def test_meson_finds_it(self):
        search = libdir(prefix()) / "pkgconfig"
        relocate = f"pkg-config --define-variable=prefix={prefix()}"
        run("meson", "setup", "build", cwd=self.folder, PKG_CONFIG_PATH=search, PKG_CONFIG=relocate)
        run("meson", "compile", "-C", "build", cwd=self.folder)
        self.check_program("build/consumer", shared=True)

    @unittest.skipUnless(shutil.which("cmake"), "needs CMake")
    def test_cmake_finds_it_unless_the_version_is_wrong(self):
        configure = ["cmake", "-GNinja", "-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix()}"]
        with self.assertRaisesRegex(AssertionError, "compatible"):
            run(*configure, "-DWANTED_VERSION=99", cwd=self.folder)
        run(*configure, f"-DWANTED_VERSION={VERSION}", cwd=self.folder)
        run("cmake", "--build", "build", cwd=self.folder)
        self.check_program("build/consumer", shared=True)
        self.check_program("build/static-consumer", shared=False)

    def test_the_command_runs(self):
        self.assertEqual(run(prefix() / "bin/quarry", "--version"), f"quarry {VERSION}\n")

    def test_the_shared_library_is_versioned_and_needs_no_logging_library(self):
        library = libdir(prefix()) / f"libquarry.so.{VERSION}"
        self.assertRegex(run("readelf", "--dynamic", library), r"SONAME.*libquarry\.so\.\d")
        self.assertNotRegex(needed_libraries(library), "spdlog|fmt|libcuda.so")

    def test_the_shared_library_exports_only_what_the_headers_declare(self):
        headers = "".join(file.read_text() for file in (prefix() / "include").rglob("*.*"))
        declared = set(re.findall(r"\w+", " ".join(re.findall(r"QUARRY_API[^;{]*", headers))))
        command = ["nm", "--dynamic", "--demangle", "--defined-only", "--format=just-symbols"]
        symbols = run(*command, libdir(prefix()) / "libquarry.so").splitlines()
        self.assertIn("quarry::Allocator::trim()", symbols)
        for symbol in symbols:
            name = re.search(r"quarry::(?:detail::)?(\w+)[^ ]*?(?:[(<]|$)", symbol)
            self.assertIn(name[1] if name else symbol, declared, symbol)


class Archive(ConsumerTest):
    def unpack_archive(self):
        run("meson", "setup", "dist-build", repository(), "-Dtests=disabled", "-Dtools=disabled")
        run("meson", "dist", "-C", "dist-build", "--no-tests", "--formats=gztar")
        shutil.unpack_archive(WORK / f"dist-build/meson-dist/quarry-{VERSION}.tar.gz", WORK)
        return WORK / f"quarry-{VERSION}"

    def test_it_builds_and_installs_through_a_git_wrap_without_tests_or_tools(self):
        source = self.unpack_archive()
        commit_all(source)
        run("meson", "setup", "whole", source)  # It fails if a test or a tool lacks a source file.

        (self.folder / "subprojects").mkdir()
        (self.folder / "subprojects/quarry.wrap").write_text(
            f"[wrap-git]\nurl = {source.as_uri()}\nrevision = HEAD\n\n"
            "[provide]\ndependency_names = quarry\n"
        )
        root = self.folder / "prefix"
        options = ["--force-fallback-for=quarry", f"-Dquarry:gpu_arch={ARCH}", "-Ddebug=false"]
        options += ["-Dquarry:optimization=0", f"--prefix={root}"]
        run("meson", "setup", "build", *options, cwd=self.folder)
        run("meson", "compile", "-C", "build", cwd=self.folder)
        self.check_program("build/consumer", shared=True)
        for folder in ("tests", "tools"):
            self.assertFalse((self.folder / "build/subprojects/quarry" / folder).exists())

        run("meson", "install", "-C", "build", cwd=self.folder)
        for folder in (self.folder / "build", self.folder / "subprojects", source):
            shutil.rmtree(folder)
        self.compile("g++", "main.cpp", *pkg_config(root))
        self.check_program("consumer", shared=True)


# What stands in for each dependency's repository: where its files go, and the system's copy.
LOCAL_SOURCES = {
    "spdlog": {"include/spdlog": "/usr/include/spdlog"},
    "cli11": {"include/CLI": "/usr/include/CLI"},
    "nlohmann_json": {"include/nlohmann": "/usr/include/nlohmann"},
    "gtest": {".": "/usr/src/googletest"},
}


class Wraps(unittest.TestCase):
    def serve_locally(self, wrap, files):
        """Points the wrap at a local repository that has its revision as a tag."""
        upstream = WORK / "upstream" / wrap.stem
        for place, original in files.items():
            if not Path(original).is_dir():
                self.skipTest(f"needs {original}")
            shutil.copytree(original, upstream / place)
        commit_all(upstream)
        text = wrap.read_text()
        run("git", "tag", re.search(r"revision = (.*)", text)[1], cwd=upstream)
        wrap.write_text(re.sub(r"url = .*", f"url = {upstream.as_uri()}", text))

    def test_they_stand_in_for_the_system_packages(self):
        run("git", "clone", repository(), "wrapped")
        for name, files in LOCAL_SOURCES.items():
            self.serve_locally(WORK / f"wrapped/subprojects/{name}.wrap", files)
        options = ["--wrap-mode=forcefallback", "-Doptimization=0", f"-Dgpu_arch={ARCH}"]
        run("meson", "setup", "wrapped/build", "wrapped", *options)

        # One user of each dependency shows that the flags are right, at a fraction of a full build.
        ninja = ["ninja", "-C", "wrapped/build"]
        users = ["lib/support/log.cpp", "tools/command/main.cpp", "tools/command/replay.cpp"]
        users.append("tests/support/main.cpp")
        run(*ninja, "subprojects/gtest/libgtest.a", *(f"../{user}^" for user in users))
        included = run(*ninja, "-t", "deps")
        for name in LOCAL_SOURCES:
            self.assertIn(f"subprojects/{name}/", included)

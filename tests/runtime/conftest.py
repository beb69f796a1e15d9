"""Scratch Python environments, and a local mirror that holds the real wheels."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pip
import pytest

from trt_ext.runtime.wheels import CLASSIC, RTX

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
OLD_NUMPY = ["numpy==1.26.2", "numpy==1.26.4", "onnx==1.16.1"] if sys.version_info < (3, 13) else []
WHEELS = [
    *(f"{name}=={RTX.pin}" for cuda in (12, 13) for name in RTX.wheels(cuda)),
    *(f"{name}==1.7.1.116" for name in RTX.wheels(13)),
    "tensorrt-rtx-cu13-bindings==1.5.0.114",
    f"tensorrt-cu12-bindings=={CLASSIC.pin}",
    *("protobuf==3.20.0", "protobuf==4.25.9", "onnx==1.22.0", "ml_dtypes==0.5.4", "typing_extensions==4.15.0", "uv"),
    *OLD_NUMPY,
    *(["numpy==2.3.5", "onnx==1.23.0"] if sys.version_info >= (3, 11) else ["onnx==1.12.0"]),
]


class Mirror:
    """A package index in a folder."""

    def __init__(self, folder):
        self.folder = folder
        self.url = (folder / "simple").as_uri()
        pending = list(WHEELS)
        while pending:  # one call of pip takes one version of each package
            batch = {requirement.partition("==")[0]: requirement for requirement in pending}.values()
            download = ["download", "-q", "--no-deps", "--only-binary", ":all:", "-d", folder]
            subprocess.run([sys.executable, "-m", "pip", *download, *batch], check=True)
            pending = [requirement for requirement in pending if requirement not in batch]
        for wheel in folder.glob("onnx-*.whl"):
            self._drop_test_suite(wheel)
        for wheel in folder.glob("*.whl"):
            page = folder / "simple" / wheel.name.partition("-")[0].replace("_", "-").lower() / "index.html"
            page.parent.mkdir(parents=True, exist_ok=True)
            with page.open("a") as file:
                file.write(f'<a href="{wheel.as_uri()}">{wheel.name}</a>\n')

    @staticmethod
    def _drop_test_suite(wheel):
        """Thousands of files, which would take most of this suite's time to write and delete."""
        unused = ("onnx/backend/", "onnx/test/", "onnx/reference/")
        with zipfile.ZipFile(wheel) as archive:
            kept = {name: archive.read(name) for name in archive.namelist() if not name.startswith(unused)}
        with zipfile.ZipFile(wheel, "w") as archive:
            for name, data in kept.items():
                if name.endswith("/RECORD"):
                    data = "".join(row for row in data.decode().splitlines(True) if not row.startswith(unused))
                archive.writestr(name, data)

    def unpacked(self, name):
        """The folder with the contents of the wheel whose file name starts so."""
        (wheel,) = self.folder.glob(f"{name}*.whl")
        folder = self.folder / "unpacked" / wheel.stem
        if not folder.exists():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
        return folder


class Host:
    """A WebUI's folder and its Python, in a path of the kind that breaks naive code."""

    def __init__(self, folder, mirror):
        self.folder, self.mirror = folder, mirror
        venv.create(folder / "venv", symlinks=True)
        self.python = folder / "venv/bin/python"
        self.site = folder / "venv/lib" / f"python{sysconfig.get_python_version()}" / "site-packages"
        (self.site / "pip").symlink_to(Path(pip.__file__).parent)
        self.extension = folder / "extensions" / "tensorrt"
        self.extension.mkdir(parents=True)
        shutil.copy(ROOT / "install.py", self.extension)
        (self.extension / "trt_ext").symlink_to(ROOT / "trt_ext")
        self.env = {
            "PATH": os.defpath,
            "HOME": str(folder.parent),
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(folder),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": mirror.url,
            "PIP_COMPILE": "no",
            "CUDA_VISIBLE_DEVICES": "",
        }

    @property
    def own(self):
        return self.site / "trt_ext_wheels"

    def add(self, *wheels, into=None):
        """Installs wheels in no time, as links: replace their files, never write to them."""
        site = into or self.site
        site.mkdir(parents=True, exist_ok=True)
        for name in wheels:
            for entry in self.mirror.unpacked(name).iterdir():
                if entry.name in ("numpy", "numpy.libs", "onnx", "google") or entry.is_file():
                    (site / entry.name).symlink_to(entry)
                else:
                    shutil.copytree(entry, site / entry.name, copy_function=os.link)
        return self

    def detach(self, package):
        """Makes a linked package this host's own, to be changed."""
        source = (self.site / package).readlink()
        (self.site / package).unlink()
        return shutil.copytree(source, self.site / package, copy_function=os.link)

    def add_onnx(self):
        if OLD_NUMPY:
            return self.add("numpy-1.26.4", "protobuf-4", "onnx-1.16.1")
        return self.add("numpy-2", "protobuf-4", "onnx-1.22", "ml_dtypes", "typing_extensions")

    def add_rtx(self, libs="1.6", bindings="1.6", into=None):
        return self.add(f"tensorrt_rtx_cu13_libs-{libs}", f"tensorrt_rtx_cu13_bindings-{bindings}", into=into)

    def add_record(self, name, version):
        """A package too large to fetch, as far as pip sees it."""
        info = self.site / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (info / "RECORD").write_text(f"{info.name}/METADATA,,\n{info.name}/RECORD,,\n")

    def add_torch(self, version, cuda):
        self.add_record("torch", version)
        (self.site / "torch").mkdir()
        (self.site / "torch/__init__.py").write_text("raise SystemExit('the installer must not import torch')")
        (self.site / "torch/version.py").write_text(f"__version__ = {version!r}\ncuda: 'Optional[str]' = {cuda!r}\n")

    def add_driver(self, sm=89, cuda=13000, status=0):
        folder = self.folder / "driver"
        folder.mkdir(exist_ok=True)
        values = [f"-DSM={sm}", f"-DCUDA={cuda}", f"-DSTATUS={status}"]
        subprocess.run(
            ["cc", "-shared", "-fPIC", *values, HERE / "driver.c", "-o", folder / "libcuda.so.1"], check=True
        )
        self.env["LD_LIBRARY_PATH"] = str(folder)

    def unpack_archive(self, release="1.6", wheel=True):
        """A folder laid out like NVIDIA's archive, whose wheel is named tensorrt_rtx and has no libraries."""
        root = self.folder / "下载 [2]" / f"TensorRT-RTX-{release}"
        libraries = self.mirror.unpacked(f"tensorrt_rtx_cu13_libs-{release}") / "tensorrt_rtx_libs"
        shutil.copytree(libraries, root / "lib", copy_function=os.link, ignore=shutil.ignore_patterns("*.py"))
        (root / "bin").mkdir()
        if wheel:
            (root / "python").mkdir()
            source = self.mirror.unpacked(f"tensorrt_rtx_cu13_bindings-{release}")
            suffix = re.compile(r"(?<=tensorrt.rtx)(.cu13)?.bindings")
            with zipfile.ZipFile(root / "python" / f"{suffix.sub('', source.name)}.whl", "w") as archive:
                for file in filter(Path.is_file, source.rglob("*")):
                    data = file.read_bytes() if file.suffix == ".so" else suffix.sub("", file.read_text())
                    archive.writestr(suffix.sub("", str(file.relative_to(source))), data)
        return root

    def run(self, *arguments):
        done = subprocess.run(arguments, cwd=self.folder, env=self.env, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self):
        """Runs install.py as the hosts do, and returns what it printed."""
        return self.run(self.python, self.extension / "install.py")

    def evaluate(self, expression, before=""):
        code = f"""
import dataclasses, json, os, sys
sys.path.append({str(self.extension)!r})
{before}
from trt_ext.runtime.commands import install_command
from trt_ext.runtime.diagnosis import diagnose
from trt_ext.runtime.installer import repair
from trt_ext.runtime.libraries import import_tensorrt

def failure():
    from trt_ext.errors import UnavailableError
    try:
        import_tensorrt()
    except UnavailableError as error:
        return str(error)

print(json.dumps({expression}, default=dataclasses.asdict))
"""
        return json.loads(self.run(self.python, "-c", code).splitlines()[-1])

    def problems(self, before=""):
        """By code, less the GPU that no test has."""
        found = self.evaluate("diagnose().problems", before)
        return {problem["code"]: problem for problem in found if problem["code"] != "no_gpu"}

    def files(self):
        """Every file of the environment outside our own folder, with what would show a change."""
        return {
            file: (file.stat().st_ino, file.stat().st_mtime_ns)
            for file in self.site.rglob("*")
            if file.is_file() and not {"__pycache__", "trt_ext_wheels", "pip"} & set(file.relative_to(self.site).parts)
        }

    @staticmethod
    def truncate(file, size):
        with file.open("rb") as stream:
            head = stream.read(size)
        file.unlink()
        file.write_bytes(head)


@pytest.fixture(scope="session")
def wheel_mirror(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the scratch environments are laid out for Linux")
    folder = tmp_path_factory.mktemp("mirror")
    yield Mirror(folder)
    shutil.rmtree(folder)


@pytest.fixture
def bare_host(tmp_path, wheel_mirror):
    folder = tmp_path / "绘世 webui [v4.9]"
    yield Host(folder, wheel_mirror)
    shutil.rmtree(folder)


@pytest.fixture
def scratch_host(bare_host):
    """With a working onnx, and no TensorRT."""
    return bare_host.add_onnx()

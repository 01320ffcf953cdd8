"""Lists what a sandboxed program may read: Python, system libraries and packages' code, but no data sets.

Landlock has only rules that allow, and a rule for a folder covers all that it holds. So a folder with data in it is
allowed entry by entry.
"""

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_SITE_NAMES = ("site-packages", "dist-packages")
# Source, binaries, templates, fonts, certificates and a package's notices. Any other file counts as data.
_CODE = re.compile(
    r"\.(py[cix]?|px[di]|typed|so(\.[\d.]+)?|a|[ch](pp)?|cc|cuh?|f(90)?|cmake|lark"
    r"|js|css|tpl|jinja2?|mako|[ot]tf|afm|pem)$|^(VERSION|version\.txt|LICENSE.*|README.*)$"
)
# Data files that common libraries cannot work without, as paths under site-packages.
_RESOURCES = (
    *("tzdata", "pytz", "dateutil", "babel/global.dat", "babel/locale-data", "jsonschema_specifications"),
    *(f"matplotlib/mpl-data/{name}" for name in ("matplotlibrc", "fonts", "stylelib", "images")),
    *("scipy/stats/_sobol_direction_numbers.npz", "text_unidecode", "wordcloud/stopwords"),
    *("networkx/generators/atlas.dat.gz", "pyfiglet/fonts", "langdetect/profiles", "langdetect/utils"),
)


def library_folders() -> list[str]:
    """Return the top folders of Python's library, the system's libraries and the installed packages."""
    return _system_folders() + _site_folders()


def packages_named_in(*sources: str) -> set[str]:
    """Return the installed packages that the sources may import, which are those whose name appears in them."""
    words = {word for source in sources for word in re.findall(r"[A-Za-z_]\w*", source)}
    if "zoneinfo" in words:
        words.add("tzdata")  # zoneinfo falls back on this package where the system has no time zones
    return words & _installed()


def readable_paths(with_packages: bool, package_data: tuple[str, ...]) -> Iterator[str]:
    """Yield the files and whole folders that a program may read.

    Installed packages' code is included if `with_packages`. `package_data` names paths under site-packages whose data
    files are included too.
    """
    sites, folders = _site_folders(), _system_folders()
    # A system folder may hold any Python's packages, or a checkout of this project.
    hidden = {*sites, str(Path(__file__).resolve().parents[2])}
    for folder in folders:
        hidden.update(str(path) for name in _SITE_NAMES for path in Path(folder).glob(f"python*/{name}"))
    for folder in folders:
        yield from _all_but(folder, hidden)
    if with_packages:
        for site in sites:
            yield from _code_in(site, {f"{site}/{name}" for name in (*_RESOURCES, *package_data)})[0]


def _site_folders() -> list[str]:
    """Return the folders from which this Python imports installed packages."""
    found = {sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}
    found |= {folder for folder in sys.path if folder.endswith(_SITE_NAMES)}
    return sorted({os.path.realpath(folder) for folder in found if _is_folder(folder)})


def _system_folders() -> list[str]:
    """Return the folders of Python's own library, of the system's shared libraries, and of time zones."""
    python = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib")]
    libraries = [f"{sys.base_prefix}/lib", "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib"]
    time_zones = sysconfig.get_config_var("TZPATH").split(os.pathsep)
    return sorted({os.path.realpath(folder) for folder in (*python, *libraries, *time_zones) if _is_folder(folder)})


@functools.cache
def _installed() -> set[str]:
    """Return the top-level names of the installed packages and modules."""
    return {entry.name.partition(".")[0] for site in _site_folders() for entry in _entries(site)}


def _is_folder(path: str) -> bool:
    return Path(path).is_absolute() and Path(path).is_dir()  # an empty TZPATH would mean the working directory


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """List a folder without its symbolic links, as Landlock judges a link by its target."""
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.is_symlink()]
    except OSError:
        return []


def _all_but(path: str, hidden: set[str]) -> Iterator[str]:
    """Yield the fewest files and folders that cover everything under `path` except the `hidden` paths."""
    if path in hidden:
        return
    if any(each.startswith(f"{path}/") for each in hidden):
        for entry in _entries(path):
            yield from _all_but(entry.path, hidden)
    else:
        yield path


def _code_in(folder: str, resources: set[str]) -> tuple[list[str], bool]:
    """Return the fewest paths inside a folder that cover its code and `resources`, and whether it holds data too."""
    paths, has_data = [], False
    for entry in _entries(folder):
        if entry.path in resources or entry.name == "__pycache__" or entry.name.endswith((".dist-info", ".egg-info")):
            paths.append(entry.path)
        elif entry.is_dir():
            inside, is_mixed = _code_in(entry.path, resources)
            paths += inside if is_mixed else [entry.path]
            has_data |= is_mixed
        elif _CODE.search(entry.name):
            paths.append(entry.path)
        else:
            has_data = True
    return paths, has_data

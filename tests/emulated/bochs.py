"""Boots Linux on a processor that Bochs emulates. An instruction that the processor lacks traps there."""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from planner.common import child
from tools.gpu_modules.toolchains import debian_root

# It has Bochs 3.0. Linux does not boot on the 3.1 of the release after.
RELEASE = "trixie"
PACKAGES = ("bochs", "bochs-term", "bochsbios", "vgabios", "isolinux", "syslinux-common", "xorriso")
PACKAGES += ("busybox-static", "linux-image-cloud-amd64")
# The guest's clock counts instructions, so its time limits hold however slow the emulation is.
INSTRUCTIONS_PER_S = 100_000_000
# Bochs announces AMX and fast string moves only in part, and its firmware fails when ACPI is turned on.
KERNEL = "console=ttyS0,115200 quiet acpi=off nohpet no5lvl mitigations=off clearcpuid=amx_tile,fsrm"
KERNEL += f" tsc_early_khz={INSTRUCTIONS_PER_S // 1000} tsc=reliable rootflags=size=90% initrd=/initrd"
SETTINGS = f"""
cpu: count=1, ips={INSTRUCTIONS_PER_S}, {{processor}}
memory: guest=2048, host=2048
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
vgaromimage: file=/usr/share/vgabios/vgabios.bin
display_library: term
com1: enabled=1, mode=file, dev=console
clock: sync=none, time0=utc
sound: driver=dummy
log: log
panic: action=fatal
error: action=ignore
"""
BOOT = """
xorriso -as mkisofs -quiet -o boot.iso -b isolinux/isolinux.bin -no-emul-boot -boot-load-size 4 \
  -boot-info-table iso && TERM=vt100 exec bochs-bin -q -f settings
"""
END = "Kernel panic"  # with which Linux also answers the end of /init
LIMIT_S = 3600


def install():
    return debian_root("bochs", RELEASE, PACKAGES, shlex.split(os.environ.get("HYBRID_TEST_MMDEBSTRAP", "")))


def write_initrd(root, layers, initrd):
    """The folders, each laid over those before it."""
    with initrd.open("wb") as file:
        for layer in layers:
            names = subprocess.check_output(["find", "."], cwd=layer)
            command = [root / "usr/bin/busybox", "cpio", "-o", "-H", "newc"]
            subprocess.run(command, input=names, stdout=file, cwd=layer, check=True)
            os.write(file.fileno(), bytes(-initrd.stat().st_size % 4))
    return initrd


def boot(root, processor, initrd, script):
    """Runs the initrd's /init with $SCRIPT set, and returns what it printed."""
    with tempfile.TemporaryDirectory(dir=root / "tmp") as name:
        folder = Path(name)
        (loader := folder / "iso/isolinux").mkdir(parents=True)
        for file in ("ISOLINUX/isolinux.bin", "syslinux/modules/bios/ldlinux.c32"):
            shutil.copy(root / "usr/lib" / file, loader)
        (loader / "isolinux.cfg").write_text(f"default /linux {KERNEL} SCRIPT={script}\n")
        shutil.copy(next(root.glob("boot/vmlinuz-*")), folder / "iso/linux")
        shutil.copy(initrd, folder / "iso/initrd")
        (folder / "settings").write_text(SETTINGS.format(processor=processor))
        (console := folder / "console").touch()
        command = ["unshare", f"--root={root}", f"--wd=/{folder.relative_to(root)}", "sh", "-c", BOOT]
        deadline = time.monotonic() + LIMIT_S
        with (
            (folder / "screen").open("w") as screen,
            child.running(command, stdout=screen, stderr=screen) as bochs,
        ):
            while bochs.poll() is None and END not in console.read_text() and time.monotonic() < deadline:
                time.sleep(1)
            bochs.kill()  # it catches the gentler signals
        return console.read_text().partition(END)[0] or (folder / "screen").read_text()

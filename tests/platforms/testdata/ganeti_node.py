"""Usage: ganeti_node.py QEMU DIR STEP [ARGUMENT...]

Does one step of an instance's life on a node, as Ganeti's node daemon would.
"""
import os
import sys

from ganeti import constants, objects
from ganeti.hypervisor.hv_kvm import KVMHypervisor

qemu, folder, step, *arguments = sys.argv[1:]
for path in ("/run/ganeti", "/var/log/ganeti/kvm"):
    os.makedirs(path, exist_ok=True)

parameters = {
    **constants.HVC_DEFAULTS[constants.HT_KVM],
    "kvm_path": qemu,
    "kernel_path": "",
    "serial_console": False,
    # The guest is a BIOS, and under TCG it needs memory of an odd size, which Ganeti could not parse behind -m.
    "kvm_extra": f"-bios {folder}/bios --m 16392K -chardev file,id=guest,path=/run/serial -device isa-serial,chardev=guest",
}
instance = objects.Instance(
    name="web.example.org", uuid="7c0a1f0e-55d1-4f6b-9a57-0d6f6a3a8c11", hypervisor=constants.HT_KVM, nics=[], disks=[],
    hvparams=parameters, beparams={**constants.BEC_DEFAULTS, "minmem": 16, "maxmem": 16},
)
node = KVMHypervisor()
steps = {
    "start": lambda: node.StartInstance(instance, [], False),
    "stop": lambda: node.StopInstance(instance, force=True),
    "info": lambda: print(node.MigrationInfo(instance)),
    "accept": lambda info, address: node.AcceptInstance(instance, info, address),
    "migrate": lambda address: node.MigrateInstance("lab", instance, address, True),
    "status": lambda: print(node.GetMigrationStatus(instance).status),
    "finalize-destination": lambda info: node.FinalizeMigrationDst(instance, info, True),
    "finalize-source": lambda: node.FinalizeMigrationSource(instance, True, True),
}
steps[step](*arguments)

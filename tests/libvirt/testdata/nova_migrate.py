"""Usage: nova_migrate.py NOVA.CONF DOMAIN HOST [DISK...]

Migrates a domain with Nova's own libvirt driver, as nova-compute does once the
conductor has chosen a host. With disks, it is a block migration. It needs no
database and no queue.
"""

import sys

import nova.monkey_patch  # noqa: F401 - it must come first, as in nova-compute
from nova import config, context, objects

objects.register_all()

from nova.virt.libvirt import driver, guest  # noqa: E402


def migrate(conf: str, name: str, host: str, disks: list[str]) -> None:
    config.parse_args(["nova-compute"], default_config_files=[conf], configure_db=False, init_rpc=False)
    compute = driver.LibvirtDriver(virtapi=None)
    compute._parse_migration_flags()
    domain = guest.Guest(compute._host.get_connection().lookupByName(name))
    instance = objects.Instance(
        uuid=domain.uuid, vm_state="active", flavor=objects.Flavor(extra_specs={}), migration_context=None, resources=None
    )
    # This is what the destination's pre_live_migration answers.
    data = objects.LibvirtLiveMigrateData(
        block_migration=bool(disks),
        bdms=[],
        serial_listen_addr="127.0.0.1",
        serial_listen_ports=[],
        supported_perf_events=[],
        target_connect_addr=driver.CONF.libvirt.live_migration_inbound_addr,
    )
    compute._live_migration_operation(context.get_admin_context(), instance, host, bool(disks), data, domain, disks)


migrate(sys.argv[1], sys.argv[2], sys.argv[3], sys.argv[4:])

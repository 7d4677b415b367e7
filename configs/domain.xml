<domain type='kvm'>
  <name>vm1</name>
  <memory unit='GiB'>8</memory>
  <vcpu>4</vcpu>
  <!-- qrdma-proxy needs no change to a domain. This element is optional: it lets an
       RDMA NIC write the guest's pages, which the destination daemon otherwise copies.
       Shared memory gets no KSM, and no transparent huge pages unless the host's
       shmem_enabled allows them. -->
  <memoryBacking>
    <source type='memfd'/>
    <access mode='shared'/>
    <!-- QEMU then touches each page first, so that the domain's memory limits and
         NUMA binding apply to it. Leave this out to keep a sparse guest sparse. -->
    <allocation mode='immediate'/>
  </memoryBacking>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
  </os>
  <features>
    <acpi/>
  </features>
  <cpu mode='host-model'/>
  <devices>
    <!-- On storage that both hosts share. -->
    <disk type='file' device='disk'>
      <driver name='qemu' type='qcow2' cache='none'/>
      <source file='/var/lib/libvirt/images/vm1.qcow2'/>
      <target dev='vda' bus='virtio'/>
    </disk>
    <interface type='bridge'>
      <source bridge='br0'/>
      <model type='virtio'/>
    </interface>
    <console type='pty'/>
  </devices>
</domain>

<domain type='kvm'>
  <name>vm1</name>
  <memory unit='GiB'>8</memory>
  <vcpu>4</vcpu>
  <!-- This element is all that qrdma-proxy needs. Without shared memory a guest
       still migrates, but its pages are relayed through QEMU. -->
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

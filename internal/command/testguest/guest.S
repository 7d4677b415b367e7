# The test guest: a BIOS that fills RAM, then rewrites and checks it for ever.
# Package testguest describes what it does. `go generate` assembles it.
	.intel_syntax noprefix
	.set ROM, 0xffff0000
	.set BASE, 0x100000
	.set PARAMS, ROM + 0xff00
	.set HOT, PARAMS		# pages that are rewritten
	.set COLD, PARAMS + 4		# pages behind them that are filled once
	.set PER_TICK, PARAMS + 8	# pages rewritten every 10 ms
	.set WATCHED, PARAMS + 12	# pages from address 0 on that are read every 10 ms
	.set SUM, 0x7800		# what those held at first
	.set EDGE, 16			# words written at each end of a hot page

	.macro put port, value
	mov dx, \port
	mov al, \value
	out dx, al
	.endm

	.code16
start:	lgdtd cs:[gdt_pointer - start]
	lidtd cs:[idt_pointer - start]
	mov eax, 0x11			# protected mode
	mov cr0, eax
	.byte 0x66, 0xea		# far jump
	.long ROM + wide - start
	.word 8

	.code32
wide:	mov ax, 16
	mov ds, ax
	mov es, ax
	mov ss, ax
	mov esp, 0x8000

	# Let the timer interrupt 100 times a second, so that the guest can sleep.
	mov dword ptr [0xfee000f0], 0x1ff
	mov dword ptr [0xfee00350], 0x700
	put 0x20, 0x11
	put 0x21, 0x00			# vector 0
	put 0x21, 0x04
	put 0x21, 0x03			# no end-of-interrupt needed
	put 0x21, 0xfe
	put 0x43, 0x34
	put 0x40, 0x9c
	put 0x40, 0x2e

	xor eax, eax
	mov edi, BASE
	mov ecx, [HOT]
	shl ecx, 10
	rep stosd
	mov ecx, [COLD]
	shl ecx, 10
	jecxz ready
fill:	imul eax, eax, 1664525
	add eax, 1013904223
	stosd
	loop fill
ready:	call survey
	mov [SUM], eax
	put 0x3f8, 'R'

	xor ebp, ebp			# the sweep
	mov esi, 1			# pages until the next sleep
sweep:	xor ebx, ebx			# the page
page:	dec esi
	jnz awake
	mov esi, [PER_TICK]
	sti
	hlt
	cli
	call survey
	cmp eax, [SUM]
	jne corrupt
	# TCG tracks a write only if the page is new to its TLB, or it has reset that at a sync of the
	# dirty bitmap. QEMU 11.1 omits many resets if postcopy-ram is on, so each visit drops the entries.
awake:	invlpg [esp - 4]
	mov eax, ebp
	call value
	invlpg [edi]
	repe scasd
	jne corrupt
	add edi, 4096 - 8 * EDGE
	mov cl, EDGE
	repe scasd
	jne corrupt
	lea eax, [ebp + 1]
	call value
	rep stosd
	add edi, 4096 - 8 * EDGE
	mov cl, EDGE
	rep stosd
	inc ebx
	cmp ebx, [HOT]
	jb page
	inc ebp
	put 0x3f8, '.'
	jmp sweep

corrupt:
	put 0x3f8, '!'
	hlt

# Turns the sweep in eax into what page ebx holds before it, and sets edi and ecx
# to the page's first edge. Each page is all zeros before every fourth sweep.
value:	imul edi, ebx, 4096
	add edi, BASE
	mov ecx, EDGE
	test eax, eax
	jz done
	add eax, ebx
	test al, 3
	jz zero
	imul eax, eax, 0x9e3779b1
	xor eax, edi
done:	ret
zero:	xor eax, eax
	ret

# Hashes the first word of each watched page that is not hot into eax.
survey:	xor eax, eax
	xor ecx, ecx
next:	cmp ecx, BASE / 4096
	jne look
	add ecx, [HOT]
look:	cmp ecx, [WATCHED]
	jae done
	imul edi, ecx, 4096
	imul eax, eax, 0x9e3779b1
	add eax, [edi]
	inc ecx
	jmp next

tick:	ret 8				# not iret, which a KVM that emulates the guest's kernel mode lacks

	.balign 8
gdt:	.quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff
idt:	.word tick - start, 8, 0x8e00, ROM >> 16
gdt_pointer:
	.word 23
	.long ROM + gdt - start
idt_pointer:
	.word 7
	.long ROM + idt - start

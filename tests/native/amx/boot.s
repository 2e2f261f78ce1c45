# A boot sector that enters long mode, enables AMX, makes the calls listed at DATA, and prints the memory after them.
# DATA holds where the printed bytes start and end, then each call's arguments and tile, then a zero.
    .intel_syntax noprefix
    .section .boot, "ax"
    .code16
    cli
    in al, 0x92                     # address line 20
    or al, 2
    out 0x92, al
    xor ax, ax
    mov ds, ax
    mov es, ax
    mov di, 0x1000                  # two levels of page tables, with one page of 1 GiB
    mov cx, 0x1000
    rep stosw
    mov word ptr [0x1000], 0x2003
    mov word ptr [0x2000], 0x83
    mov eax, 0x1000
    mov cr3, eax
    mov eax, 0x40620                # PAE, and the saving of vector state
    mov cr4, eax
    mov ecx, 0xC0000080             # long mode
    rdmsr
    or eax, 0x100
    wrmsr
    lgdt [segments]
    mov eax, 0x80000023             # paging and protection
    mov cr0, eax
    ljmp 8, offset long_mode

    .code64
long_mode:
    mov esp, DATA
    xor ecx, ecx
    xor edx, edx
    mov eax, 0x600E7                # AVX-512's state, the tile configuration and the tiles
    xsetbv
    mov ebx, DATA + 16
next_call:
    mov rdi, [rbx]
    mov rsi, [rbx + 8]
    xor edx, edx
    call kernel
    add rbx, 16
    cmp qword ptr [rbx], 0
    jne next_call

    mov rsi, [DATA]
    mov al, '<'
    out 0xE9, al
next_byte:                          # as two letters, from a to p
    mov al, [rsi]
    shr al, 4
    add al, 'a'
    out 0xE9, al
    lodsb
    and al, 15
    add al, 'a'
    out 0xE9, al
    cmp rsi, [DATA + 8]
    jne next_byte
    mov al, '>'
    out 0xE9, al
    mov esi, offset shutdown
    mov ecx, 8
    mov dx, 0x8900
    rep outsb
    hlt

shutdown:
    .ascii "Shutdown"
segments:                           # The null entry doubles as the table's own address.
    .word 15
    .long segments
    .word 0
    .quad 0x00209A0000000000
    .org 510
    .word 0xAA55

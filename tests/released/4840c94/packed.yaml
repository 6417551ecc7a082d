version: v1.32.1
url: "packed.img.zst"
checksum: sha256:ab4ca692dff13900536a4d3efeedf3cb3be9b1fb9622c90bc921e7d1cbcf9404
size: 600001
compatible: "gateway"
signature: "kInjc/bdAISUsHx8pw8KJrIUxJE/VHVj1IVZ66F8hmDc4Rv0rt3onn7yYc9CAhHMj7+0bnNPWlTZ/bUs8sLsCQ=="

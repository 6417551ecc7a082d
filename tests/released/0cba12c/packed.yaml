version: v1.32.1
url: "packed.img.zst"
checksum: sha256:426ca32e4c7335c7e0f61949d492050cb77bcf2e9335a89f577efad234c8580a
size: 600001
compatible: "gateway"
signature: "EDMb8aeitHrA5cznRg372lTXaOY4rOekakDS4y3oRoZd6uu6Z1ElQ5JwH5EXm8bBJ9upDExos6692/HmCEMOCg=="
deltas:
  - from: v1.32.0
    fromChecksum: sha256:5b6954bd92d05a59513d6ab0c33befd12cca934885a6398e8f102b24a044e523
    url: "packed.img.zst.from-v1.32.0.delta"

//! The `slotup` binary. All of its code is in the library, and begins at `cli::main`.

fn main() -> std::process::ExitCode {
    slotup::main()
}

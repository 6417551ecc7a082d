fn main() -> std::process::ExitCode {
    slotup::main()
}

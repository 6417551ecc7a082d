//! One boot of board/sim/board. Reads the environment as `NAME=VALUE` lines, and
//! prints the kernel's command line and then each variable that U-Boot changes.

mod imitation;

fn main() -> std::io::Result<()> {
    let stored = imitation::parse(&std::io::read_to_string(std::io::stdin())?);
    let boot = imitation::boot(&stored, imitation::Faults::default());
    println!("{}", boot.command_line().unwrap_or_default());
    for (name, value) in boot.changes(&stored) {
        println!("{name}={value}");
    }
    Ok(())
}

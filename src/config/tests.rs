use super::*;

fn read(pairs: &[(&str, &str)]) -> Result<Settings> {
    Settings::read(&|name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
}

#[test]
fn values_are_read_as_people_type_them() {
    let settings = read(&[
        ("COLLRS_TRANSPORT", " TCP "),
        ("COLLRS_CHUNK_SIZE", "1 MiB"),
        ("COLLRS_TIMEOUT", "1.5s"),
        ("COLLRS_WARN_INTERVAL", "0"),
        ("COLLRS_PORT_RANGE", "5000 - 5010"),
        ("COLLRS_HOSTID", ""),
        ("NCCL_HOSTID", "Left"),
        ("NCCL_DEBUG", "anything"),
        ("NCCL_SOCKET_FAMILY", "AF_INET6"),
    ])
    .unwrap();
    assert_eq!(settings.transport, Transport::Tcp);
    assert_eq!(settings.chunk_size, Some(1 << 20));
    assert_eq!(settings.timeout, Some(Duration::from_millis(1500)));
    assert_eq!(settings.warn_interval, None);
    assert_eq!(settings.socket_family, Some(Family::IPv6));
    assert_eq!(settings.port_range, Some(5000..=5010));
    assert_eq!(settings.hostid.as_deref(), Some("Left"));
}

#[test]
fn an_unreadable_value_is_refused_by_name() {
    for (name, value) in [
        ("COLLRS_TRANSPORT", "udp"),
        ("COLLRS_DETERMINISTIC", "maybe"),
        ("COLLRS_CHUNK_SIZE", "99999999999999G"),
        ("COLLRS_STAGING_SIZE", "1K"),
        ("COLLRS_PIPELINE_DEPTH", "0"),
        ("COLLRS_CUDA_GRID", "0"),
        ("COLLRS_CUDA_CLUSTER", "9"),
        ("COLLRS_TIMEOUT", "-1"),
        ("COLLRS_INIT_TIMEOUT", "nan"),
        ("COLLRS_PORT_RANGE", "9-8"),
        ("COLLRS_DEBUG", "loud"),
        ("COLLRS_SOCKET_FAMILY", "AF_UNIX"),
    ] {
        let message = read(&[(name, value)]).err().expect(name).to_string();
        assert!(message.contains(name) && message.contains(value), "{message}");
    }
}
